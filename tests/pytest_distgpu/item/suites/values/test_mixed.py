"""A plain test sets up a fixture that patches, and a distributed test then names it."""

import os
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def remove():
    with mock.patch("os.remove") as spy:
        yield spy


def test_ok_plain(remove):
    os.remove(__file__)


def test_distributed(with_comms, remove):
    os.remove(__file__)
