"""A suite written for `torchrun -m pytest`."""

import os

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")


def test_nodes():
    x = torch.tensor([int(os.environ["NODE"])])
    dist.all_reduce(x)
    assert (dist.get_world_size(), x.item()) == (4, 2)
