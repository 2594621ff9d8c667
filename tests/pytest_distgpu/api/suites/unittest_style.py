"""A script that ends in `run_tests()`, or in `unittest.main()` if UNITTEST is set."""

# The star import is under test too.
# ruff: noqa: F403, F405

import os
import unittest

import torch
import torch.distributed as dist

from pytest_distgpu.testcase import *


class TestIt(DistributedTestCase):
    @property
    def world_size(self):
        return 3

    @classmethod
    def setUpClass(cls):
        cls.prepared = int(os.environ["RANK"])

    def setUp(self):
        self.value = torch.ones(2, device=self.device)
        self.device = self.value.device

    @skip_if_asan()
    @with_comms
    def test_sum(self):
        dist.all_reduce(self.value)
        self.assertEqual(self.value, torch.full((2,), 3.0))
        self.assertEqual(self.prepared, self.rank)

    def test_group_opens_on_use(self):
        self.assertFalse(dist.is_initialized())
        self.assertEqual(self.process_group.size(), 3)

    @with_comms()
    def test_fails(self):
        self.assertEqual(self.rank % 2, 0)

    @with_comms
    @skip_if_lt_x_gpu(64)
    @requires_nccl()
    def test_gpus(self):
        self.fail()

    @requires_nccl
    @skip_if_lt_x_gpu(64)
    @with_comms
    def test_gpus_reversed(self):
        self.fail()

    def test_skips_itself(self):
        self.skipTest("no")

    @unittest.skip("never")
    def test_skipped(self):
        self.fail()

    @unittest.expectedFailure
    def test_expected(self):
        self.assertEqual(self.rank, 0)


if __name__ == "__main__":
    unittest.main(verbosity=2) if os.environ.get("UNITTEST") else run_tests()
