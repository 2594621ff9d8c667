"""Tests whose ranks end in different ways."""

import atexit
import ctypes
import os
import sys
import threading
import time
import unittest

import pytest
import torch.distributed as dist

from pytest_distgpu.testcase import DistributedTestCase

pytestmark = pytest.mark.world_size(2)


@pytest.mark.world_size(4)
def test_same_failure():
    assert 1 == 2


def test_two_failures(with_comms, rank):
    dist.barrier()
    if rank == 0:
        raise KeyError("zero")
    raise ValueError("one")


def test_failure_outranks_skip(with_comms, rank):
    dist.barrier()
    if rank == 0:
        pytest.skip("no")
    raise ValueError("one")


def test_all_skip():
    pytest.skip("nowhere")  # line: all skip


@pytest.mark.world_size(3)
def test_victims(with_comms, rank):
    assert rank != 1
    dist.barrier()


def test_own_connection_error():
    raise RuntimeError("Connection reset by peer")


@pytest.mark.xfail(strict=True)
def test_xfail_on_one_rank(rank):
    assert rank == 0


@pytest.mark.xfail(strict=True)
def test_strict_xpass():
    pass


@pytest.mark.xfail(strict=False)
def test_xpass():
    pass


@pytest.mark.xfail(raises=KeyError)
def test_xfail_ignores_victims(with_comms, rank):
    if rank:
        raise KeyError
    dist.barrier()


@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_exception(with_comms, rank):
    dist.barrier()
    raise [KeyError, ValueError][rank]


@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_crash(rank):
    os._exit(0)


@pytest.mark.xfail
def test_xfail_crash(rank):
    os.abort()


def test_imperative_xfail(rank):
    if rank:
        pytest.xfail("known")


def test_imperative_xfail_hides_no_failure(with_comms, rank):
    dist.barrier()
    if rank:
        pytest.xfail("known")
    raise ValueError


def test_mark_added_in_rank(request, rank):
    request.applymarker(pytest.mark.xfail(strict=True))
    assert rank


@pytest.fixture
def slow_teardown(tmp_path, rank):
    yield
    time.sleep(1.6)
    print("torn down")


def test_failing_ranks_finish_their_teardown(slow_teardown):
    raise AssertionError


def test_late_failure(rank):
    time.sleep(1.5 * rank)
    assert rank == 0


def test_child_runs_on_into_the_harness(rank):
    if pid := os.fork():
        os.waitpid(pid, 0)
        assert rank == 0


def test_thread_crashes_after_the_test(rank):
    threading.Timer(0.1, os.abort).start()


def test_exit_handler_runs():
    atexit.register(print, "handled")


def test_output(rank):
    print("python", rank)
    print("error", rank, file=sys.stderr)
    ctypes.CDLL(None).printf(b"from C\n")
    os.system("echo from a child")
    os.write(1, bytes(range(256)))
    assert False, "\x00\x1b\udc80"  # noqa: B011


def test_flood(rank):
    print("HEAD" + "x" * 5_000_000 + "TAIL")
    raise AssertionError


def test_output_before_a_crash(rank):
    print("last words", end="")
    os._exit(1)


def test_log_before_a_crash(rank):
    import logging

    logging.getLogger("mine").error("rank %d gives up", rank)
    os.abort()


def test_one_line_two_messages(with_comms, rank):
    dist.barrier()
    raise ValueError(f"\nshard {rank} is stale")


@pytest.mark.world_size(1, timeout=60)
def test_logs_from_a_signal_handler():
    import logging
    import signal

    handled = []

    def handler(*_):
        logging.getLogger("mine").error("tick")
        handled.append(signal.setitimer(signal.ITIMER_REAL, 0.0005))

    signal.signal(signal.SIGALRM, handler)
    handler()
    while len(handled) < 200:
        logging.getLogger("mine").error("x" * 100_000)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)


def test_no_gpu():
    raise RuntimeError("No CUDA GPUs are available")


class TestUnittest(DistributedTestCase):
    @unittest.expectedFailure
    def test_expected(self):
        self.assertEqual(self.rank, 0)

    @unittest.expectedFailure
    def test_unexpected(self):
        pass
