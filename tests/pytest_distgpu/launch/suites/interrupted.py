"""Each test writes to the FIFO named ready once it is time for Ctrl-C."""

import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from pytest_distgpu import once


def sleep_until_interrupted():
    Path("ready").write_text("")
    time.sleep(600)  # line: sleep


def test_earlier():
    raise AssertionError("to be read after Ctrl-C")


@pytest.fixture
def resource(tmp_path, with_comms, rank):
    yield
    Path(f"torn-down-{rank}").touch()


@pytest.fixture
def slow_setup(resource, rank):
    dist.barrier()
    time.sleep(600) if rank else sleep_until_interrupted()


@pytest.fixture
@once
def slow_in_pytest(tmp_path):
    sleep_until_interrupted()


@pytest.fixture
def slow_teardown(tmp_path, with_comms, rank):
    yield
    if rank == 0:
        sleep_until_interrupted()


def test_call(resource, rank):
    dist.barrier()
    time.sleep(600) if rank else sleep_until_interrupted()


def test_setup(slow_setup):
    pass


def test_teardown(slow_teardown):
    pass


def test_fixture_in_pytest(slow_in_pytest, with_comms):
    pass


def test_deaf(tmp_path, with_comms, rank):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    dist.barrier()
    time.sleep(600) if rank else sleep_until_interrupted()
