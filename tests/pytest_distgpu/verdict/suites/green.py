"""Tests that would be green but for what another rank does later."""

import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure

pytestmark = pytest.mark.world_size(2, timeout=120)


def fail_after_the_grace_period():
    time.sleep(1.7)
    raise AssertionError("late")


def test_skip(rank):
    if rank == 0:
        pytest.skip("no loss here")
    fail_after_the_grace_period()


@pytest.mark.xfail(raises=NotImplementedError)
def test_xfail_raises(rank):
    if rank == 0:
        raise NotImplementedError
    fail_after_the_grace_period()


@pytest.mark.xfail(raises=RankFailure)
def test_xfail_crash(rank):
    if rank == 0:
        os._exit(1)
    fail_after_the_grace_period()


@pytest.mark.xfail(raises=(RankFailure, KeyError))
def test_both_expected(with_comms, rank):
    dist.barrier()
    if rank == 0:
        raise KeyError
    os._exit(1)


@pytest.mark.xfail(raises=RankFailure)
def test_expected_mismatch(with_comms, rank):
    dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2)) if rank else dist.barrier()


def test_peer_waits_in_a_collective(with_comms, rank):
    if rank == 0:
        pytest.skip("no")
    dist.barrier()  # line: barrier


@pytest.mark.xfail(reason="known")
def test_peer_waits_to_open_a_group(rank):
    assert rank == 0
    dist.init_process_group("gloo")  # line: init


@pytest.mark.world_size(3, timeout=120)
def test_peers_deadlock(with_comms, rank):
    if rank == 0:
        pytest.skip("no")
    dist.recv(torch.ones(1), 3 - rank)


def test_addresses(with_comms, rank):
    elsewhere = [torch.ones(1) for _ in range(1 + 50 * rank)]
    x = elsewhere[-1]
    warnings.warn(f"about {x.item}", stacklevel=1)
    dist.barrier()
    assert x.item() == 2
