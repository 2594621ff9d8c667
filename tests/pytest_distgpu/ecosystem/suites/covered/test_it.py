"""Calls each function of lib.py but one, from ranks that end in different ways."""

import time

import lib
import pytest

from pytest_distgpu import once, run


@pytest.fixture(scope="module")
@once
def elsewhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("..")
        yield


def test_passes(with_comms, rank, elsewhere):
    lib.step(rank, "")


def test_fails(with_comms, rank):
    assert not lib.before_failing()


@pytest.mark.world_size(1, timeout=3)
def test_hangs():
    lib.before_hanging()
    time.sleep(60)


def test_run():
    run(lambda comms: lib.in_run(), world_size=1)
