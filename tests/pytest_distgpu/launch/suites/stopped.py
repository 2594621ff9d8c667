"""Tells through the FIFO named ready that it has begun, and ends when the FIFO named go does."""

import time
from pathlib import Path

import pytest


@pytest.mark.world_size(1, timeout=3)
def test_it():
    time.sleep(0.2)  # for the supervisor to start the test's clock
    Path("ready").write_text("")
    Path("go").read_text()
    time.sleep(0.2)  # and to look at it again
