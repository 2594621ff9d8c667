"""Tests that enter the debugger. The session reads `secret` at the prompt."""

import pytest
import torch.distributed as dist


@pytest.mark.world_size(2, timeout=3)
def test_fails(with_comms, rank):
    secret = 40 + rank  # noqa: F841
    assert rank == 0
    dist.barrier()


@pytest.mark.world_size(2, timeout=3)
def test_breaks(with_comms, rank):
    secret = 50 + rank  # noqa: F841
    breakpoint()
    dist.barrier()


@pytest.mark.world_size(2)
def test_subtest(subtests, rank):
    with subtests.test():
        assert rank == 0


def test_after(with_comms):
    pass
