"""Prints what each rank makes of a string."""

import pytest

from pytest_distgpu import run


@pytest.mark.parametrize("turn", range(2))
def test_marked(with_comms, turn):
    print(hash("weight"))


def test_run():
    print(run(lambda comms: hash("weight"), world_size=2))
