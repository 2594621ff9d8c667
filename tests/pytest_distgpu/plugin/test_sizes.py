"""Sizes in bytes, as options and keywords take them."""

import pytest

from pytest_distgpu._core.errors import BadInput
from pytest_distgpu._core.settings import byte_size


@pytest.mark.parametrize(
    "given, size",
    [
        (4096, 4096),
        (1e9, 10**9),
        ("4096", 4096),
        ("12 B", 12),
        ("24GiB", 24 * 2**30),
        (" 512 mb\r\n", 512 * 10**6),
        ("1.5 kib", 1536),
        ("2G", 2 * 10**9),
        ("1Ti", 2**40),
    ],
)
def test_spellings(given, size):
    assert byte_size("the size", given) == size


@pytest.mark.parametrize(
    "given", [0, -1, True, float("nan"), "", "GiB", "0GB", "-1GB", "1 GiBs", "9" * 400, [1]]
)
def test_a_bad_size_is_refused(given):
    with pytest.raises(BadInput, match=r"(?s)the size is .*such as 24GiB"):
        byte_size("the size", given)
