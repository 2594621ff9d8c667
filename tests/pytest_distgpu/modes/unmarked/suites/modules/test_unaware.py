"""Knows nothing of ranks, and uses our names for its own ends."""

import os

import pytest

os.environ["FOR_ALL"] = "1"


class TestOwnSize:
    world_size = 8

    @pytest.mark.parametrize("world_size", [4])
    def test_it(self, world_size):
        assert (self.world_size, world_size) == (8, 4)


def test_keeps_its_variable(rank):
    assert (os.environ["FOR_ALL"], os.environ["RANK"]) == ("1", str(rank))
