"""Reads its rank from the environment on import."""

import os
import signal
import time
import unittest

import pytest
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ.setdefault("OWN_CACHE", f"cache-{RANK}")
os.environ["FOR_ALL"] = "1"


@pytest.fixture(scope="session")
def group():
    dist.init_process_group("gloo")
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_true_ranks(group):
    seen = [None] * SIZE
    dist.all_gather_object(seen, (RANK, os.environ["OWN_CACHE"]), group)
    assert seen == [(rank, f"cache-{rank}") for rank in range(3)]


@pytest.mark.parametrize("device", [f"cpu:{RANK}"])
def test_own_parameter(device, rank):
    assert device == f"cpu:{rank}"


def test_dies(group):
    if RANK == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def test_fails_on_one(group):
    assert RANK != 1
    dist.barrier()


@pytest.mark.skipif(SIZE != 3, reason="the pytest process must know the size too")
def test_goes_on(group):
    assert group.size() == 3


@pytest.mark.skipif(SIZE < 4, reason="needs 4 ranks")
def test_skipped():
    raise AssertionError


@pytest.mark.skipif(RANK != 0, reason="rank 0 only")
def test_slow_failure_beside_a_skip():
    time.sleep(1.8)  # longer than peers are given once a rank has failed
    raise AssertionError


@pytest.mark.skipif(RANK != 2, reason="the last rank only")
def test_fails_where_rank_0_skips():
    raise KeyError


class Last(unittest.TestCase):
    @unittest.skipUnless(RANK == 2, "the last rank only")
    def test_fails(self):
        raise KeyError

    @unittest.skip("nowhere")
    def test_skipped(self):
        raise KeyError


@pytest.mark.world_size(2)
def test_marked(world_size):
    assert SIZE == world_size == 2
