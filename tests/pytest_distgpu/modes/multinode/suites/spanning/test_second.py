"""A second module, whose fixture fails in teardown on node 1."""

import os

import pytest

from pytest_distgpu import once


@pytest.fixture(scope="module")
@once
def untidy():
    yield
    assert os.environ["NODE"] == "0", "left a module's mess"


def test_second_module(with_comms, untidy):
    if os.environ["NODE"] == "1":
        print("only on node 1")  # line: remote


def test_second_ends_locally():
    pass
