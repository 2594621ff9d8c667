"""Sixty tests, of which six fail."""

import pytest


@pytest.mark.parametrize("index", range(60))
def test(with_comms, index):
    assert index % 10 or with_comms.rank
