"""Ranks run under the scheduling policy with which gloo spins least."""

import os
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_BATCH is Linux's")
@pytest.mark.world_size(2, device="cpu")
def test_no_thread_of_a_rank_takes_a_busy_core_on_waking(with_comms):
    threads = [int(thread) for thread in os.listdir("/proc/self/task")]
    assert len(threads) > 2
    assert {os.sched_getscheduler(thread) for thread in threads} == {os.SCHED_BATCH}
