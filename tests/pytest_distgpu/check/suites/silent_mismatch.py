"""Passes only with the check off."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import record_collectives


@pytest.mark.parametrize("n", range(2))
def test_silent(with_comms, rank, n):
    dist.all_reduce(torch.ones([(2, 3), (3, 2)][rank]))


def test_recording(with_comms):
    with record_collectives() as calls:
        dist.barrier()
    assert len(calls) == 1
