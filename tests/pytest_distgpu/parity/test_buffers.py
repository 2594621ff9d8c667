"""Buffers are compared, unless training or the layout makes them differ by rank."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fsdp_lite
from fsdp_lite import FSDP, MixedPrecision
from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")

DDP = functools.partial(fsdp_lite.DDP, broadcast_buffers=False)


class Net(nn.Linear):
    """None of its buffers affects the loss."""

    def __init__(self, *, statistics=False):
        super().__init__(3, 3)
        self.statistics = statistics
        self.register_buffer("table", torch.tensor([1001.0, -torch.inf, 3.0, 4.0]))
        self.register_buffer("steps", torch.tensor(2**40), persistent=False)
        self.register_buffer("cache", None)
        for name in ("seen", "peak", "earlier_peak"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        self.cache = torch.ones(2)
        if self.statistics:
            self.seen += len(x)
            self.earlier_peak.copy_(self.peak)
            self.peak.copy_(self.peak.max(x.max()))
        return super().forward(x)


def check(parallelize, statistics=False, **options):
    torch.manual_seed(0)
    model, batches = Net(statistics=statistics), torch.randn(3, 4, 3)
    assert_parity(model, parallelize, batches, lambda m, x: m(x).square().mean(), **options)


def after_forward(change, wrap=DDP):
    """Changes the model on rank 1 alone."""

    def parallelize(model):
        if dist.get_rank():
            model.register_forward_hook(lambda *_: (change(model), None)[1])
        return wrap(model)

    return parallelize


def test_sound_buffers_pass(with_comms):
    def cut(model):
        model.table = model.table.chunk(2)[with_comms.rank]
        return model

    def in_microbatches(module, batch):
        loss = sum(module(part).square().mean() for part in batch.chunk(2)) / 2
        loss.backward()
        return loss

    in_half = functools.partial(FSDP, mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))
    for parallelize in (DDP, DistributedDataParallel, in_half):
        check(parallelize)
        check(parallelize, statistics=True, accumulate=3)
        check(parallelize, statistics=True)
    check(cut, statistics=True, data_parallel=False, forward_backward=in_microbatches)


def test_wrong_buffers_are_named(with_comms):
    def zeroed(model):
        model.table.zero_()
        return DDP(model)

    with pytest.raises(ParityError, match=r"^step 0 .*the buffer 'table'"):
        check(zeroed)
    for change, statistics, message in [
        (lambda m: m.table[2:].fill_(torch.nan), False, r"'table'.*2 of 4 .*first at \[2\].*nan"),
        (lambda m: m.peak.fill_(torch.inf), True, r"'peak'.*wrapped: inf; one process: finite"),
        (lambda m: m.table[2].add_(1), True, r"'table'.*wrapped: 4; one process: 3"),
        (lambda m: m.steps.add_(1), False, r"'steps'.*off by 1 .*every rank must have the same"),
        (lambda m: m.cache.mul_(2), False, "'cache'"),
        (lambda m: m.seen.add_(1), True, r"'seen'.*wrapped: 3; one process: 2"),
    ]:
        with pytest.raises(ParityError, match=f"(?s)^step 1: the buffer {message}") as caught:
            check(after_forward(change), statistics)
        assert "on rank 1\n" in str(caught.value)
    with pytest.raises(ParityError, match="the buffer 'table'"):
        check(after_forward(lambda m: m.table.mul_(2), wrap=lambda m: m), data_parallel=False)
