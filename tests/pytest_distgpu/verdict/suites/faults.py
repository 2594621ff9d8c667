"""One test for each case in cases.json: a fault, its rank and phase, and what the peer does."""

import atexit
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


class Odd(BaseException):
    def __str__(self):
        raise RuntimeError("no text")


def fault(kind):
    if kind == "assert":
        assert 1 == 2  # line: assert
    if kind == "fail":
        pytest.fail("told to")  # line: fail
    if kind == "odd":
        raise Odd()  # line: odd
    if kind == "interrupt":
        raise KeyboardInterrupt  # line: interrupt
    if kind == "pytest_exit":
        pytest.exit("told to")  # line: pytest_exit
    if kind == "sys_exit":
        sys.exit(0)  # line: sys_exit
    if kind == "os_exit_0":
        os._exit(0)  # line: os_exit_0
    if kind == "os_exit_3":
        os._exit(3)  # line: os_exit_3
    if kind == "segv":
        ctypes.string_at(0)  # line: segv
    if kind == "abort":
        os.abort()  # line: abort
    if kind == "term":
        os.kill(os.getpid(), signal.SIGTERM)  # line: term
        time.sleep(60)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)  # line: kill
    if kind == "skip":
        pytest.skip("not today")  # line: skip
    if kind == "hang":
        time.sleep(600)  # line: hang
    if kind == "hang_in_c":
        ctypes.PyDLL(None).sleep(600)  # line: hang_in_c


def act(case, rank, phase):
    kind, culprit, when, peer = case
    if when != phase:
        return
    dist.barrier()
    if rank == culprit:
        fault(kind)
    elif peer == "waits":
        dist.all_reduce(torch.ones(1))
    elif peer == "sleeps":
        time.sleep(600)
    elif peer == "spins":
        while True:
            pass


@pytest.fixture
def around(with_comms, rank, case):
    act(case, rank, "setup")
    yield
    act(case, rank, "teardown")


def timeout(case):
    return pytest.mark.world_size(2, timeout=2 if "hang" in case[0] else 120)


@pytest.mark.parametrize(
    "case", [pytest.param(c, id="-".join(map(str, c)), marks=timeout(c)) for c in CASES]
)
def test(around, rank, case):
    act(case, rank, "call")
    if case[2] == "exit":
        atexit.register(act, case, rank, "exit")
