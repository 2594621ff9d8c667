"""Starts OpenMP's threads on import."""

import pytest
import torch
from threaded import multiply_on_two_threads

torch.set_num_threads(2)
torch.ones(10_000_000).exp().sum()


@pytest.mark.world_size(2, timeout=60)
def test_pool(with_comms, rank):
    multiply_on_two_threads()
