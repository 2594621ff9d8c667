"""Tests whose stores and ports must not meet those of another worker."""

import pytest
import torch
import torch.distributed as dist


@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("index", range(3))
def test_store(with_comms, index, worker_id):
    x = torch.tensor([index])
    dist.all_reduce(x)
    assert (x, worker_id[:2]) == (2 * index, "gw")


@pytest.mark.world_size(3)
@pytest.mark.parametrize("index", range(3))
def test_port(index):
    dist.init_process_group("gloo")
    x = torch.tensor([index])
    dist.all_reduce(x)
    assert x == 3 * index


@pytest.mark.xdist_group("one")
def test_fails(with_comms, rank):
    print("said", rank)
    assert rank == 0  # line: assert
