"""After each test that meets or makes trouble comes an innocent one."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from pytest_distgpu import once
from pytest_distgpu._launch import launcher
from pytest_distgpu._launch.template import hazards

fork = hazards.os.fork


def fork_unless_told():
    """Stands in for the limit on processes, which does not bind root."""
    if os.path.exists("no-forks"):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return fork()


hazards.os.fork = fork_unless_told


@pytest.fixture
@once
def few_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 24, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
@once
def no_forks():
    Path("no-forks").touch()
    yield
    os.unlink("no-forks")


@pytest.fixture
@once
def full_disk(monkeypatch):
    def mkdir(path, *args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    monkeypatch.setattr(launcher.os, "mkdir", mkdir)


def test_sees_no_child():
    assert psutil.Process().children() == []


@pytest.mark.world_size(2, timeout=99999999999)
def test_huge_timeout(with_comms, rank):
    time.sleep(0.1 * rank)
    dist.barrier()


def test_kills_its_children():
    subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    for child in psutil.Process().children(recursive=True):
        child.kill()
        child.wait()


def test_after_the_killing(with_comms):
    pass


def test_before_a_large_test(few_descriptors, with_comms):
    pass


@pytest.mark.world_size(12)
def test_too_many_descriptors(few_descriptors):
    pass


def test_after_too_many_descriptors(few_descriptors, with_comms):
    pass


def test_plain_after_too_many_descriptors():
    pass


@pytest.mark.world_size(2)
def test_too_many_processes(no_forks):
    pass


@pytest.mark.world_size(2)
def test_full_disk(full_disk):
    pass


@pytest.mark.world_size(2)
def test_full_disk_in_a_rank():
    Path("/dev/full").write_text("row")


def test_after_the_limits(with_comms):
    pass


@pytest.mark.world_size(1)
def test_kills_the_template():
    loner = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("loner").write_text(str(loner.pid))
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def test_the_loner_is_gone():
    assert not psutil.pid_exists(int(Path("loner").read_text()))
