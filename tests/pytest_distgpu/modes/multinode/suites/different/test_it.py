"""Has another id on each node."""

import os

import pytest


@pytest.mark.parametrize("x", ["same", f"of{os.environ['GROUP_RANK']}"])
def test_it(x):
    pass
