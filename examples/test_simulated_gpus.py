"""GPU tests, as one writes them for a cluster. On a machine without GPUs, run them with

    pytest examples/test_simulated_gpus.py --distgpu-simulate-gpus=8

Add --runxfail to read the reports of the two bugs.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.gpu


@pytest.mark.world_size(8, backend="nccl")
def test_hybrid_sharding_on_eight_gpus(with_comms):
    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(nn.Linear(4, 4, bias=False).cuda(), mesh=mesh)
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.full((1, 4), float(with_comms.rank), device="cuda")).sum().backward()
    own = model.weight.grad.to_local()
    assert own.device == torch.device("cuda", with_comms.rank)
    assert own.tolist() == [[3.5] * 4]  # the mean of the ranks' inputs


@pytest.mark.xfail(reason="both ranks use cuda:0", raises=dist.DistBackendError, strict=True)
@pytest.mark.world_size(2)
def test_set_device_is_forgotten():
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1).cuda())


# A real GPU reports no race, and mostly wins this one.
@pytest.mark.xfail(reason="the copy may not have ended", strict=False)
@pytest.mark.world_size(1)
def test_prefetch_without_a_wait():
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = torch.ones(4).pin_memory().cuda(non_blocking=True)
    assert batch.sum().item() == 4
