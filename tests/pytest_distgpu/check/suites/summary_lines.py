"""Tests that pass, each with something for the summary to say, or with nothing."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run
from pytest_distgpu._check import calls, kernels, operators

two_ranks = pytest.mark.world_size(2, device="cpu")


def drop_a_handle(comms):
    dist.broadcast(torch.ones(1), 0, async_op=True)
    dist.barrier()


@two_ranks
def test_dropped(with_comms):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()


def test_dropped_under_run():
    run(drop_a_handle, world_size=2, device="cpu")


@two_ranks
def test_waited_for(with_comms):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True).get_future().wait()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.join():
        model(torch.ones(1)).backward()


@two_ranks
def test_our_own_fault(with_comms, monkeypatch):
    monkeypatch.setattr(calls, "describe", lambda *_: {}["a bug"])
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2


@two_ranks
def test_unknown_operator(with_comms):
    del operators.OPERATORS["reduce_"]
    kernels.detach()
    kernels.attach()
    dist.reduce(torch.ones(1), 0)
