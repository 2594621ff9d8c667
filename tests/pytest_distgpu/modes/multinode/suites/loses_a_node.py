"""The rank on node $VICTIM sends its own pytest the signal $HOW."""

import os
import signal
import threading

import pytest
import torch.distributed as dist

NODE = int(os.environ["NODE"])
VICTIM, HOW = int(os.environ["VICTIM"]), getattr(signal, os.environ["HOW"])


@pytest.fixture(scope="session")
def pytest_pid():
    yield os.getpid()
    open(f"torn-down-{NODE}", "w").close()


@pytest.fixture(scope="session")
def answer():
    return 42


def test_before(with_comms, pytest_pid):
    pass


@pytest.mark.xfail(reason="covers a failure, but not a lost node")
def test_loses(with_comms, pytest_pid, request):
    request.getfixturevalue("answer")  # so our pytest has passed on that the setup is over
    with open("ranks", "a") as file:
        print(os.getpid(), file=file)
    dist.barrier()
    if NODE == VICTIM:
        os.kill(pytest_pid, HOW)
        threading.Event().wait()
    dist.barrier()


def test_after():
    pass
