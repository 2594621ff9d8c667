"""A first distributed test, and torch's own data-parallel wrappers under the plugin."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.world_size(2, 4)
def test_sum(with_comms):
    x = torch.ones(1, device=with_comms.device)
    dist.all_reduce(x)
    assert x.item() == with_comms.world_size


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4, device=device)).square().mean().backward()
        optimizer.step()


def test_ddp_keeps_replicas_equal(with_comms):
    # Each rank has its own seed, so the replicas start out different.
    model = DistributedDataParallel(nn.Linear(4, 4).to(with_comms.device))
    train(model, with_comms.device)
    first = model.module.weight.detach().clone()
    dist.broadcast(first, src=0)
    assert torch.equal(model.module.weight, first)


def test_fully_shard_trains_half_of_each_weight(with_comms):
    mesh = init_device_mesh(with_comms.device.type, (2,))
    model = fully_shard(nn.Linear(4, 6).to(with_comms.device), mesh=mesh)
    before = model.weight.full_tensor().norm()
    train(model, with_comms.device)
    assert model.weight.to_local().shape == (3, 4)
    assert model.weight.full_tensor().norm() < before
