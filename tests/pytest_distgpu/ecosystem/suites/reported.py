"""Tests that give pytest's reports something of each kind to show."""

import logging
import os
import time
import warnings

import pytest

pytestmark = pytest.mark.world_size(2)


@pytest.fixture(scope="module")
def shared():
    return 1


@pytest.fixture
def own():
    return 2


def test_passes(shared, own, record_property, rank):
    record_property("same", "<&>")
    record_property("rank", rank)
    warnings.warn("mind the gap", stacklevel=1)
    logging.warning("logged by %d", rank)  # line: log
    time.sleep(0.3 * rank)


def test_fails(rank):
    hidden = "local" + " value"  # noqa: F841
    os.write(1, b"\x00\xff]]><b>\x1b[0m")
    assert rank == 0, "<cause> \x00"  # line: assert


def test_crashes(rank):
    if rank:
        os.abort()


def test_last():
    pass
