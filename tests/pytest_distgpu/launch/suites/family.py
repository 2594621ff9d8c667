"""Ranks that start children, and tell their process ids through the FIFO named pids."""

import os
import subprocess
import time

import torch.distributed as dist


def family():
    child = subprocess.Popen(["sleep", "600"])
    loner = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return [os.getppid(), os.getpid(), child.pid, loner.pid]


def test_ends(with_comms):
    with open("ended", "a") as file:
        print(*family()[1:], file=file)
    dist.barrier()
    assert with_comms.rank == 0


def test_hangs(with_comms):
    found = [None, None]
    dist.all_gather_object(found, family())
    if with_comms.rank == 0:
        with open("pids", "w") as fifo:
            print(*found[0], *found[1], file=fifo)
    time.sleep(600)


def test_after(with_comms):
    pass
