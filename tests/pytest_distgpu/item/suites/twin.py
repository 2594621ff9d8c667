"""Copied into two folders, so that two modules define a class of one name."""

from pathlib import Path

import pytest


class Value:
    where = Path(__file__).parent.name


@pytest.fixture(scope="module")
def value():
    return Value()


@pytest.mark.parametrize("folder", [Value.where], ids=lambda folder: folder[:2])
def test_twin(with_comms, value, folder):
    assert isinstance(value, Value)
    assert value.where == folder
    assert value.where in __file__
