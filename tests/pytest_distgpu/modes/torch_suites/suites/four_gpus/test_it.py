"""Tests that look at the GPUs which their ranks are given."""

import os
import sys

from torch.testing._internal import common_distributed as theirs


class Case(theirs.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_sees_all(self):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"

    def test_wants_more(self):
        sys.exit(theirs.TEST_SKIPS["multi-gpu-8"].exit_code)


def test_unmarked(world_size):
    assert world_size == 3
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
