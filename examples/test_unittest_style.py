"""Runs under pytest, and as `python examples/test_unittest_style.py`."""

import torch
import torch.distributed as dist

from pytest_distgpu.testcase import (
    DistributedTestCase,
    requires_nccl,
    run_tests,
    skip_if_lt_x_gpu,
    with_comms,
)


class TestBroadcast(DistributedTestCase):
    @property
    def world_size(self):
        return 4

    def check(self):
        x = torch.full((2,), self.rank, device=self.device)
        dist.broadcast(x, src=3)
        self.assertEqual(x, [3, 3])

    @with_comms
    def test_anywhere(self):
        self.check()

    @with_comms
    @skip_if_lt_x_gpu(4)
    @requires_nccl()
    def test_on_gpus(self):
        self.check()


if __name__ == "__main__":
    run_tests()
