"""A project's own fixtures, under our names."""

import pytest


@pytest.fixture
def with_comms():
    return "own"


@pytest.fixture
def rank():
    return 7
