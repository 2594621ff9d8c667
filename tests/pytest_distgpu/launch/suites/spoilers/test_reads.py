"""Reads RANK on import."""

from os import environ

import pytest
from threaded import multiply_on_two_threads

RANK = int(environ.get("RANK", 0))


@pytest.mark.world_size(2, timeout=60)
def test_reads(with_comms, rank):
    multiply_on_two_threads()
    assert rank == RANK
