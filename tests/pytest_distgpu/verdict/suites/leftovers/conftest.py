"""Set-up that the pytest process alone undoes."""

import atexit
import os
import tempfile
import threading

import pytest

from pytest_distgpu._launch import supervisor

supervisor._CLOSING = 1.0
stop = threading.Event()
SCRATCH = tempfile.TemporaryDirectory(prefix="scratch-")
FOLDER = tempfile.mkdtemp(prefix="scratch-")
atexit.register(os.rmdir, FOLDER)
atexit.register(os.mkdir, "exited")  # fails if it runs twice


def pytest_sessionstart():
    if "SERVER" in os.environ:
        threading.Thread(target=stop.wait, name="server", daemon=False).start()


def pytest_sessionfinish():
    stop.set()


@pytest.fixture(scope="session", autouse=True)
def first_test(request):
    return request.session.items[0]
