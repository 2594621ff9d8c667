"""A rank that has failed must not hold its test until the timeout."""

from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def result(make_suite):
    return make_suite({"test_it.py": Path(__file__).parent / "suites/lingering.py"}).run()


@pytest.mark.parametrize(
    "name", ["thread_left_running", "teardown_needs_a_peer", "teardown_blocks_in_an_operator"]
)
def test_the_failure_is_reported_before_the_timeout(result, name):
    test = result[f"test_{name}"]
    assert test.status == "failed"
    assert test.message.startswith("rank 1: KeyError")
    assert test.duration < 60
