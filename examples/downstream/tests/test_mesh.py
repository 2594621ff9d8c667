import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from pytest_distgpu import assert_parity


def test_shard_groups(mesh, with_comms):
    x = torch.tensor([with_comms.rank], device=with_comms.device)
    dist.all_reduce(x, group=mesh.get_group("shard"))
    assert x.item() == [0 + 1, 2 + 3][with_comms.rank // 2]


def test_sharding_keeps_the_output(model, sharded_model, with_comms):
    x = torch.randn(3, 4, device=with_comms.device)
    assert sharded_model[0].weight.to_local().shape == (4, 4)
    torch.testing.assert_close(sharded_model(x), model(x))


def test_training(model, mesh, with_comms):
    batches = torch.linspace(-1, 1, 96, device=with_comms.device).view(3, 8, 4)
    assert_parity(
        model,
        lambda copy: fully_shard(copy, mesh=mesh),
        list(batches),
        lambda model, batch: model(batch).square().mean(),
    )


@pytest.mark.gpu
def test_training_on_gpus(model, mesh, with_comms):
    assert with_comms.device.type == "cuda"
    test_training(model, mesh, with_comms)
