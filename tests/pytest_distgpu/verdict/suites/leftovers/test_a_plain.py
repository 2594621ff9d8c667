import os
import tempfile

import pytest

FOLDER = tempfile.mkdtemp(prefix="plain-")  # ranks import this file through session.items


def teardown_module():
    os.rmdir(FOLDER)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("value", [1, 2])
def test_plain(value):
    assert value


def test_deselected():
    raise AssertionError
