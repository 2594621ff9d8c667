"""Tests that the ranks of the test before them do not suit."""

import os

import pytest
import torch.distributed as dist

from pytest_distgpu.testcase import DistributedTestCase

pytestmark = pytest.mark.world_size(2)


def test_opens_ours(with_comms):
    pass


def test_opens_its_own():
    dist.init_process_group("gloo")


class TestSubtest(DistributedTestCase):
    def test_fails(self):
        os.FAILED_HERE = True
        with self.subTest():
            self.fail()


def test_after_a_failure(with_comms):
    assert not hasattr(os, "FAILED_HERE")
