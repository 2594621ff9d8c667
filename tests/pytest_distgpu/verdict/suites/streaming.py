"""Rank 1 cannot end until someone writes to the FIFO named go."""

from pathlib import Path

import pytest


@pytest.mark.world_size(2)
def test(rank):
    print("né", rank)
    if rank == 1:
        Path("go").read_text()
    print("unfinished", end="")
