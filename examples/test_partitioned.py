"""Checks how a sampler splits data among the ranks: `pytest examples/test_partitioned.py`."""

import pytest
from torch.utils.data import DistributedSampler

from pytest_distgpu import assert_partitioned

pytestmark = pytest.mark.world_size(4, device="cpu")


def check_two_epochs(sampler, *, set_epoch=True):
    orders = []
    for epoch in range(2):
        if set_epoch:
            sampler.set_epoch(epoch)
        assert_partitioned(sampler, of=range(len(sampler.dataset)))
        orders.append(tuple(sampler))
    assert_partitioned(orders)  # no rank gets the same samples in the same order twice


def test_each_sample_is_seen_once_in_each_epoch(with_comms):
    check_two_epochs(DistributedSampler(range(12)))


def test_padding_that_is_counted_twice_is_caught(with_comms):
    with pytest.raises(AssertionError, match="2 are repeated"):
        check_two_epochs(DistributedSampler(range(10)))


@pytest.mark.world_size(2, nodes=2, device="cpu")
def test_the_local_rank_used_as_the_rank_is_caught(with_comms):
    with pytest.raises(AssertionError, match="6 are missing"):
        check_two_epochs(DistributedSampler(range(12), rank=with_comms.local_rank))


def test_a_forgotten_set_epoch_is_caught(with_comms):
    with pytest.raises(AssertionError, match="2 times on rank 0"):
        check_two_epochs(DistributedSampler(range(12)), set_epoch=False)
