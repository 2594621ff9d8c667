"""Runs every Python block of the migration guide, as the file that its first line names."""

import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[3] / "docs" / "migration.md"
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


OUTCOMES = {
    "torch_case/test_before.py::SumTest::test_sum": "passed",
    "torch_case/test_after.py::SumTest::test_sum": "passed",
    "deepspeed_style/test_zero.py::TestShards::test_each_size[ws1]": "passed",
    "deepspeed_style/test_zero.py::TestShards::test_each_size[ws2]": "passed",
    "deepspeed_style/test_zero.py::TestShards::test_loads_on_fewer_ranks": "passed",
    "composer_style/test_marks.py::test_size[1-cpu]": "passed",
    "composer_style/test_marks.py::test_size[2-cpu]": "passed",
    "composer_style/test_marks.py::test_size[1-gpu]": "skipped",
    "composer_style/test_marks.py::test_size[2-gpu]": "skipped",
    "torchrun_after/test_broadcast_marked.py::test_broadcast": "passed",
}


@pytest.fixture(scope="module")
def suite(make_suite):
    blocks = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text("utf-8"), re.DOTALL | re.M)
    files = {block.partition("\n")[0].removeprefix("# "): block for block in blocks}
    assert len(files) == len(blocks)
    assert all(re.fullmatch(r"\w+/test_\w+\.py", name) for name in files)
    return make_suite(files)


@pytest.fixture(scope="module")
def run(suite):
    return suite.run("--distgpu-torch-suites", "--ignore=torchrun_before", env=NO_GPUS)


@pytest.fixture(scope="module")
def outcomes(run):
    """By whole id, since tests in different files have one name."""
    return {
        report["nodeid"]: report["outcome"]
        for report in run.reports
        if report["when"] == "call" or report["outcome"] != "passed"
    }


@pytest.mark.parametrize("nodeid", OUTCOMES)
def test_a_snippet_for_plain_pytest(run, outcomes, nodeid):
    assert outcomes.get(nodeid) == OUTCOMES[nodeid], run.output


def test_every_test_is_listed(run, outcomes):
    assert set(outcomes) == set(OUTCOMES), run.output


def test_the_snippet_for_torchrun(suite):
    suite.run("--distgpu-unmarked=2", "torchrun_before").assert_all_passed(1)
