"""Imports a library that opens a group."""

import grouped  # noqa: F401
import pytest
import torch.distributed as dist


@pytest.mark.world_size(2, 3)
def test_group_of_the_import(rank, world_size):
    assert (dist.get_rank(), dist.get_world_size()) == (rank, world_size)
