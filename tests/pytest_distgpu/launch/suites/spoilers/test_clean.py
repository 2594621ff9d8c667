"""A module that ranks need not import for themselves."""

import os

import pytest
from threaded import multiply_on_two_threads

PID = os.getpid()


@pytest.mark.world_size(2, timeout=60)
def test_clean(with_comms, rank):
    multiply_on_two_threads()
    assert os.getpid() != PID
