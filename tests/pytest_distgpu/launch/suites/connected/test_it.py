"""Ranks that connected during the previous test behave as if they had not."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_distgpu.testcase import DistributedTestCase, with_comms


class TestOpening(DistributedTestCase):
    def setUp(self):
        assert not dist.is_initialized()
        self.file = f"{os.environ['MASTER_PORT']}.ready"
        if self.rank == 0:
            time.sleep(0.2)
            open(self.file, "w").close()

    @with_comms
    def test_is_a_barrier(self):
        assert os.path.exists(self.file)

    @with_comms
    def test_is_a_barrier_again(self):
        assert os.path.exists(self.file)


@pytest.mark.parametrize("turn", range(2))
def test_the_group_works(with_comms, turn):
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.all_reduce(total, group=dist.new_group())
    assert total.item() == 4


@pytest.mark.world_size(2)
def test_a_test_without_a_group_has_no_connection():
    assert not psutil.Process().net_connections("tcp")
