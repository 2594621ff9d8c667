"""The follower freezes the leader from a fixture that never returns."""

import os
import pathlib
import signal
import threading

import pytest


@pytest.fixture(scope="session")
def stuck():
    if os.environ["NODE"] == "0":
        return pathlib.Path("leader").write_text(str(os.getpid()))
    os.kill(int(pathlib.Path("leader").read_text()), signal.SIGSTOP)
    threading.Event().wait()


def test_it(with_comms, stuck):
    pass
