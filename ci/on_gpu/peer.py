"""The test of cost.py under torch's harness.

It is a file apart, since importing that harness starts CUDA, after which our ranks cannot fork.
"""

import os
import sys
import types
import unittest

import torch
import torch.distributed as dist

from ci.on_gpu.cost import all_reduce
from pytest_distgpu._launch.devices import nccl
from pytest_distgpu._launch.devices.choice import Placement

# torch's harness takes its base class from this package, which does not come with torch.
sys.modules["expecttest"] = types.ModuleType("expecttest")
sys.modules["expecttest"].TestCase = unittest.TestCase

from torch.testing._internal.common_distributed import MultiProcessTestCase  # noqa: E402


class TestPeer(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_peer(self):
        shared = Placement("cuda", "nccl", 1, shared=True)
        os.environ.update(nccl.variables(shared, self.rank, True, os.environ))
        # Simulated GPUs do not reach the processes of torch's own launcher.
        backend, device = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size)
        all_reduce(device)
        dist.destroy_process_group()
