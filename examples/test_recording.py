"""Asserts what a model communicates: `pytest examples/test_recording.py`."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_distgpu import record_collectives

pytestmark = pytest.mark.world_size(2)


def test_nothing_is_sent_under_no_sync(with_comms):
    model = DistributedDataParallel(nn.Linear(8, 8).to(with_comms.device))
    batch = torch.randn(4, 8, device=with_comms.device)
    with record_collectives() as calls, model.no_sync():
        model(batch).sum().backward()
    assert calls == []


def test_each_gradient_is_sent_once(with_comms):
    model = DistributedDataParallel(nn.Linear(8, 8).to(with_comms.device))
    loss = model(torch.randn(4, 8, device=with_comms.device)).sum()
    with record_collectives() as calls:
        loss.backward()
    assert {call.op for call in calls} == {"all_reduce"}
    assert sum(call.nbytes for call in calls) == sum(p.nbytes for p in model.parameters())


def test_each_sharded_layer_is_gathered_twice(with_comms):
    mesh = init_device_mesh(with_comms.device.type, (with_comms.world_size,))
    model = nn.Sequential(*(fully_shard(nn.Linear(8, 8), mesh=mesh) for _ in range(3)))
    fully_shard(model, mesh=mesh)
    with record_collectives() as calls:
        model(torch.randn(4, 8, device=with_comms.device)).sum().backward()
    ops = [call.op for call in calls]
    assert ops.count("all_gather_into_tensor") == 2 * len(model)
    assert ops.count("reduce_scatter_tensor") == len(model)
