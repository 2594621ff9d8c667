"""Each test would fail on a group counter or a store key of the one before."""

import os

import pytest
import torch.distributed as dist


def test_private_group(with_comms):
    print(os.getpid())
    if with_comms.rank == 0:
        dist.destroy_process_group(dist.new_group([0]))


@pytest.mark.parametrize("turn", [1, 2])
def test_new_world(with_comms, turn):
    print(os.getpid())
    group = dist.new_group([0, 1])
    assert group.group_name == "1"
    store = dist.distributed_c10d._get_default_store()
    store.add("arrived", 1)
    dist.barrier(group)
    assert store.add("arrived", 0) == 2
    dist.barrier()
    dist.destroy_process_group(group)
