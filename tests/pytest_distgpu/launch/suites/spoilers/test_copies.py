"""Copies the environment on import."""

import os

import pytest
from threaded import multiply_on_two_threads

ENV = dict(os.environ)


@pytest.mark.world_size(2, timeout=60)
def test_copies(with_comms, rank):
    multiply_on_two_threads()
    assert ENV["RANK"] == str(rank)
