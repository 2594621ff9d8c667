"""What the check has left out or found doubtful is said in the summary, naming the tests."""

from pathlib import Path

import pytest

from pytest_distgpu._check import operators
from pytest_distgpu._core import torch_private


@pytest.fixture(scope="module")
def lines(make_suite):
    result = make_suite(Path(__file__).parent / "suites/summary_lines.py").run(dynamo=True)
    result.assert_all_passed(5)
    return [line for line in result.output.splitlines() if line.startswith("distgpu: ")]


def about(lines, name):
    return [line.removeprefix("distgpu: ") for line in lines if f"::{name})" in line]


@pytest.mark.parametrize(
    ("name", "call"),
    [("test_dropped", "all_reduce at test_it.py:20"), ("test_dropped_under_run", "broadcast at")],
)
def test_a_handle_that_is_never_waited_for(lines, name, call):
    (line,) = about(lines, name)
    assert line.startswith(f"1 test (test_it.py::{name}) never waited for the async {call}")


def test_a_later_wait_a_future_and_torchs_own_handles_need_no_line(lines):
    assert about(lines, "test_waited_for") == []


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("test_our_own_fault", "the check failed with KeyError: a bug"),
        ("test_unknown_operator", "the check does not know the operator c10d::reduce_"),
    ],
)
def test_calls_that_were_not_checked(lines, name, why):
    assert about(lines, name) == [
        f"not every call was checked in 1 test (test_it.py::{name}): {why}"
    ]


def test_every_operator_of_this_torch_is_known():
    found = torch_private.collective_ops()
    on_groups = {name for name, (_, arguments) in found.items() if "process_group" in arguments}
    assert on_groups <= operators.OPERATORS.keys()
