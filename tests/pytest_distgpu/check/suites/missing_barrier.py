"""A race that a quiet machine hides."""

import time

import pytest
import torch.distributed as dist


@pytest.mark.parametrize("barrier", ["missing", "present"])
@pytest.mark.parametrize("attempt", range(10))
def test_race(with_comms, rank, tmp_path, attempt, barrier):
    dist.barrier()
    if rank == 0:
        (tmp_path / "weights").touch()
    if barrier == "present":
        dist.barrier()
    time.sleep(0.005)  # other work, which hides the race on a quiet machine
    assert (tmp_path / "weights").exists()
