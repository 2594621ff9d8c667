"""Uses what a plugin read on import."""

import sys

import pytest
from threaded import multiply_on_two_threads


@pytest.mark.world_size(2, timeout=60)
def test_it(with_comms, rank):
    multiply_on_two_threads()
    assert rank == sys.modules["site-packages.early"].RANK
