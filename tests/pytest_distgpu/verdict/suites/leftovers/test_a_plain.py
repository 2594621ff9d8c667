import pytest


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("value", [1, 2])
def test_plain(value):
    assert value


def test_deselected():
    raise AssertionError
