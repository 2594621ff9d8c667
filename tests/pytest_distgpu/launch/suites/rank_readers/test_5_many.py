"""Reads its rank and the size, for more ranks than there may be templates."""

import os

import psutil
import pytest

PLACE = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


@pytest.mark.world_size(2, 9)
def test_true_place(rank, world_size):
    assert PLACE == (str(rank), str(world_size))  # noqa: SIM300


def test_templates_are_bounded():
    below_roots = [child for root in psutil.Process().children() for child in root.children()]
    assert len([child for child in below_roots if os.getsid(child.pid) == child.pid]) == 8
