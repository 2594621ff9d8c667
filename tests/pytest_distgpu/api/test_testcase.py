"""The unittest style, under pytest, under `run_tests()` and under `unittest.main()`."""

import re
import sys
from pathlib import Path

import pytest
import torch

from pytest_distgpu.testcase import DistributedTestCase

SUITES = Path(__file__).parent / "suites"


STATUSES = {
    "test_sum": "passed",
    "test_group_opens_on_use": "passed",
    "test_fails": "failed",
    "test_gpus": "skipped",
    "test_gpus_reversed": "skipped",
    "test_skips_itself": "skipped",
    "test_skipped": "skipped",
    "test_expected": "xfailed",
}


@pytest.fixture(scope="module")
def under_run_tests(make_suite):
    suite = make_suite(SUITES / "unittest_style.py")
    python = suite.python(dynamo=True)
    env = {"PYTEST_PLUGINS": "suite_recorder", "SUITE_PYTHON": python}
    return suite.run("test_it.py", command=[python], env=env)


@pytest.fixture(scope="module")
def under_unittest(make_suite):
    suite = make_suite(SUITES / "unittest_style.py")
    return suite.run("test_it.py", command=[sys.executable], env={"UNITTEST": "1"})


def unittest_statuses(run):
    words = {"ok": "passed", "FAIL": "failed", "skipped": "skipped", "expected": "xfailed"}
    found = re.findall(r"^(test_\w+) .* \.\.\. (\w+)", run.output, re.MULTILINE)
    return {name: words.get(word) for name, word in found}


@pytest.mark.parametrize("name", STATUSES)
def test_status_under_run_tests(under_run_tests, name):
    assert under_run_tests[f"TestIt::{name}"].status == STATUSES[name], under_run_tests.output


def test_run_tests_runs_every_test_and_exits_with_1(under_run_tests):
    assert set(under_run_tests.tests) == {f"TestIt::{name}" for name in STATUSES}
    assert under_run_tests.code == 1


def test_run_tests_names_the_rank_at_fault(under_run_tests):
    assert under_run_tests["TestIt::test_fails"].message == "rank 1: AssertionError: 1 != 0"


@pytest.mark.parametrize("name", STATUSES)
def test_status_under_unittest(under_unittest, name):
    assert unittest_statuses(under_unittest).get(name) == STATUSES[name], under_unittest.output


def test_unittest_runs_every_test(under_unittest):
    assert set(unittest_statuses(under_unittest)) == set(STATUSES), under_unittest.output


def test_unittest_names_the_rank_at_fault(under_unittest):
    assert "rank 1: AssertionError: 1 != 0" in under_unittest.output


@pytest.mark.parametrize(
    "a, b",
    [
        (torch.ones(2), torch.ones(2) + 1e-7),
        (torch.ones(1), 1),
        ([1.0, 2.0], torch.tensor([1.0, 2.0])),
        ({"a": [torch.ones(1), "x"]}, {"a": (torch.ones(1), "x")}),
        ("x", "x"),
    ],
)
def test_equal_values(a, b):
    DistributedTestCase().assertEqual(a, b)
    with pytest.raises(AssertionError):
        DistributedTestCase().assertNotEqual(a, b)
    with pytest.raises(AssertionError):
        DistributedTestCase().assertEqual([a], [b, b])


@pytest.mark.parametrize(
    "a, b",
    [
        (torch.ones(2), torch.ones(2) + 1e-3),
        (torch.ones(2), torch.ones(1, 2)),
        (torch.ones(1), torch.tensor([float("nan")])),
        (torch.ones(1, dtype=torch.int64), 1.5),
        (torch.ones(2), 1),
        (torch.ones(1), None),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}),
        ([torch.ones(1), "x"], [torch.ones(1), "y"]),
        (1.0, 1.0 + 1e-9),
    ],
)
def test_unequal_values(a, b):
    DistributedTestCase().assertNotEqual(a, b)
    with pytest.raises(AssertionError):
        DistributedTestCase().assertEqual(a, b)


@pytest.mark.world_size(1)
class TestAMarkOutranksTheAttribute(DistributedTestCase):
    world_size = 3

    def test_size(self):
        self.assertEqual((self.world_size, self.process_group.size()), (1, 1))


def test_a_comparison_that_breaks_is_no_inequality():
    with pytest.raises(AssertionError):
        DistributedTestCase().assertNotEqual(torch.ones(1), torch.ones(1), rtol="1e-3")
