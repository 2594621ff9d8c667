"""Sixty tests, of which six fail."""

import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("index", range(60))
def test(with_comms, index):
    Path("template").write_text(str(os.getppid()))
    assert index % 10 or with_comms.rank
