"""One all-reduce on two ranks that share a GPU, under our harness and under torch's."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

from pytest_distgpu._launch.devices import nccl
from pytest_distgpu._launch.devices.choice import Placement

TESTS = 4


def all_reduce(device):
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert total.item() == 2


@pytest.mark.gpu
@pytest.mark.world_size(2)
@pytest.mark.parametrize("index", range(TESTS))
def test_ours(with_comms, index):
    all_reduce(with_comms.device)


class TestPeer(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def check(self):
        shared = Placement("cuda", "nccl", 1, shared=True)
        os.environ.update(nccl.variables(shared, self.rank, True, os.environ))
        # Simulated GPUs do not reach the processes of torch's own launcher.
        backend, device = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size)
        all_reduce(device)
        dist.destroy_process_group()


for index in range(TESTS - 2):
    setattr(TestPeer, f"test_{index}", TestPeer.check)
