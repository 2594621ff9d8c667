"""The unittest style, under pytest, under `run_tests()` and under `unittest.main()`."""

import re
import sys

import pytest
import torch

from pytest_distgpu.testcase import DistributedTestCase

SOURCE = """
import os, sys, unittest
import torch, torch.distributed as dist
from pytest_distgpu.testcase import *

class TestIt(DistributedTestCase):
    @property
    def world_size(self):
        return 3

    @classmethod
    def setUpClass(cls):
        cls.prepared = int(os.environ["RANK"])

    def setUp(self):
        self.value = torch.ones(2, device=self.device)
        self.device = self.value.device

    @skip_if_asan()
    @with_comms
    def test_sum(self):
        dist.all_reduce(self.value)
        self.assertEqual(self.value, torch.full((2,), 3.0))
        self.assertEqual(self.prepared, self.rank)

    def test_group_opens_on_use(self):
        self.assertFalse(dist.is_initialized())
        self.assertEqual(self.process_group.size(), 3)

    @with_comms()
    def test_fails(self):
        self.assertEqual(self.rank % 2, 0)

    @with_comms
    @skip_if_lt_x_gpu(64)
    @requires_nccl()
    def test_gpus(self): self.fail()

    @requires_nccl
    @skip_if_lt_x_gpu(64)
    @with_comms
    def test_gpus_reversed(self): self.fail()

    def test_skips_itself(self):
        self.skipTest("no")

    @unittest.skip("never")
    def test_skipped(self): self.fail()

    @unittest.expectedFailure
    def test_expected(self):
        self.assertEqual(self.rank, 0)

if __name__ == "__main__":
    unittest.main(verbosity=2) if os.environ.get("UNITTEST") else run_tests()
"""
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


def test_run_tests(make_suite):
    env = {"PYTEST_PLUGINS": "suite_recorder"}
    run = make_suite(SOURCE).run("test_it.py", command=[sys.executable], env=env)
    assert run.statuses == {f"TestIt::{name}": status for name, status in STATUSES.items()}
    assert run["TestIt::test_fails"].message == "rank 1: AssertionError: 1 != 0"
    assert run.code == 1


def test_unittest_main(make_suite):
    run = make_suite(SOURCE).run("test_it.py", command=[sys.executable], env={"UNITTEST": "1"})
    words = {"ok": "passed", "FAIL": "failed", "skipped": "skipped", "expected": "xfailed"}
    found = re.findall(r"^(test_\w+) .* \.\.\. (\w+)", run.output, re.MULTILINE)
    assert {name: words.get(word) for name, word in found} == STATUSES, run.output
    assert "rank 1: AssertionError: 1 != 0" in run.output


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
