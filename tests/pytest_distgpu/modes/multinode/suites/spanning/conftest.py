"""Logs a fixture's life on each node, and collects in another order on node 1."""

import os

import pytest

from pytest_distgpu import once

NODE = int(os.environ["NODE"])


def log(event):
    with open("events", "a") as file:
        print(NODE, event, file=file)


def pytest_collection_modifyitems(items):
    if NODE:
        items.reverse()


@pytest.fixture(scope="module", autouse=True)
@once
def per_module(request):
    log(f"up {request.module.__name__}")
    yield
    log(f"down {request.module.__name__}")
