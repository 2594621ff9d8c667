"""Tests that leave something behind: threads, garbage, text in buffers, a group that hangs."""

import gzip
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

ROWS = open("rows.txt", "a")  # noqa: SIM115
if os.environ.setdefault("FIRST_PID", str(os.getpid())) == str(os.getpid()):
    ROWS.write("header\n")
else:
    time.sleep(float(os.environ.get("SLOW_IMPORT", 0)))
kept = []
ranks = pytest.mark.world_size(2)
as_errors = pytest.mark.filterwarnings("error")


class Handle:
    def __del__(self):
        raise ValueError("in __del__")


def save():
    raise OSError("the checkpoint was lost")  # line: save


def start_a_thread_that_fails_at_exit():
    def outlive_the_test():
        threading.main_thread().join()  # returns once the process waits for its threads
        save()

    threading.Thread(target=outlive_the_test, name="saver").start()


def join_a_failing_thread(comms):
    thread = threading.Thread(target=save, name="saver")
    thread.start()
    thread.join()


@ranks
@as_errors
def test_sound(with_comms, rank, request, first_test):
    dist.all_reduce(torch.ones(1))
    ROWS.write(f"rank {rank}\n")
    kept.append(open(f"own{rank}.txt", "w"))  # noqa: SIM115
    kept.append(gzip.open(f"own{rank}.gz", "wt"))  # noqa: SIM115
    for file in kept:
        file.write("row\n")
    names = [item.name for item in request.session.items]
    assert names[:3] == ["test_plain[1]", "test_plain[2]", "test_sound"]
    assert len(names) == len(request.session.items) == request.session.testscollected
    assert request.session.items.index(request.node) == 2
    assert first_test.get_closest_marker("filterwarnings").args == ("default",)


@ranks
def test_thread():
    start_a_thread_that_fails_at_exit()


@pytest.mark.world_size(1)
@as_errors
def test_thread_as_error():
    start_a_thread_that_fails_at_exit()


@ranks
@as_errors
def test_joined_thread():
    join_a_failing_thread(None)


@ranks
@as_errors
def test_thread_of_a_test_that_skips():
    start_a_thread_that_fails_at_exit()
    pytest.skip("no")


@ranks
@as_errors
@pytest.mark.xfail(raises=KeyError)
def test_thread_beside_an_expected_failure():
    start_a_thread_that_fails_at_exit()
    raise KeyError


@ranks
@as_errors
def test_finalizer():
    handle = Handle()
    handle.itself = handle


@ranks
@as_errors
def test_unclosed_file():
    box = [open(__file__)]  # noqa: SIM115
    box.append(box)


@as_errors
def test_run():
    run(join_a_failing_thread, world_size=2)


@ranks
def test_full_disk():
    kept.append(open("full.txt", "w"))  # noqa: SIM115
    kept[-1].write("row")
    # Only files on a disk are flushed, so the limit stands in for a full one.
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@ranks
def test_closing_hangs(with_comms):
    dist.destroy_process_group = lambda: time.sleep(600)


@pytest.mark.world_size(1, timeout=2)
def test_slow_import():
    pass
