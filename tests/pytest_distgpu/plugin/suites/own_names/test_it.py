"""Uses the project's own marks and fixtures."""

import os
import sys

import pytest


@pytest.mark.gpu("any", "words")
def test_gpu():
    pass


@pytest.mark.world_size(2, 3)
def test_size():
    pass


def test_fixtures(with_comms, rank, world_size):
    assert (with_comms, rank, world_size) == ("own", 7, 2)


@pytest.mark.skip_if_asan
def test_untouched():
    assert "torch" not in sys.modules
    assert type(os.environ) is os._Environ
