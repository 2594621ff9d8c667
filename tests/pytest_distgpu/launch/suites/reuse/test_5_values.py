"""A kept rank lets go of each test's fixture values, which may hold much GPU memory."""

import weakref

import pytest

ALIVE = weakref.WeakSet()
TURNS = []


class Value:
    pass


@pytest.fixture
def value():
    ALIVE.add(made := Value())
    return made


@pytest.mark.parametrize("turn", [1, 2])
def test_one_value(with_comms, value, turn):
    TURNS.append(turn)
    assert (len(TURNS), set(ALIVE)) == (turn, {value})
