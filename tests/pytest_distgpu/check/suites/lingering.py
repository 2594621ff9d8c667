"""Rank 1 fails, and then cannot get out."""

import threading
import time

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.world_size(2, device="cpu", timeout=60)


def test_thread_left_running(with_comms, rank):
    if rank:
        threading.Thread(target=threading.Event().wait).start()
        raise KeyError


@pytest.fixture
def group_in_teardown(with_comms):
    yield
    dist.new_group()


def test_teardown_needs_a_peer(group_in_teardown, rank):
    if rank:
        raise KeyError
    time.sleep(600)


@pytest.fixture
def operator_blocks_in_teardown(with_comms):
    """As NCCL's operators do, where gloo's return a handle at once."""
    yield
    dist.monitored_barrier(with_comms.group)


def test_teardown_blocks_in_an_operator(operator_blocks_in_teardown, rank):
    if rank:
        raise KeyError
    time.sleep(600)
