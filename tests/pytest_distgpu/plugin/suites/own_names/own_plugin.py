"""Another plugin's fixture, under our name."""

import pytest


@pytest.fixture
def world_size():
    return 2
