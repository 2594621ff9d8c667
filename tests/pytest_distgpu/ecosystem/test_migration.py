"""Runs every block of the migration guide, as the file that its first line names."""

import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[3] / "docs" / "plugin" / "migration.md"

OUTCOMES = {
    "torch_case/test_before.py::SumTest::test_sum": "passed",
    "torch_case/test_after.py::SumTest::test_sum": "passed",
    "test_zero.py::TestShards::test_each_size[ws1]": "passed",
    "test_zero.py::TestShards::test_each_size[ws2]": "passed",
    "test_zero.py::TestShards::test_loads_on_fewer_ranks": "passed",
    "test_zero.py::TestSizeFromFixture::test_size[1]": "passed",
    "test_zero.py::TestSizeFromFixture::test_size[3]": "passed",
    "test_zero.py::TestOwnGroup::test_has_no_group": "passed",
    "test_marks.py::test_size[1-cpu]": "passed",
    "test_marks.py::test_size[2-cpu]": "passed",
    "test_marks.py::test_size[1-gpu]": "skipped",
    "test_marks.py::test_size[2-gpu]": "skipped",
    "test_marks.py::test_only_rank_0_writes": "passed",
    "torchrun_after/test_broadcast_marked.py::test_broadcast": "passed",
}


@pytest.fixture(scope="module")
def suite(make_suite):
    blocks = re.findall(r"^```\w+\n(.*?)^```", GUIDE.read_text("utf-8"), re.DOTALL | re.M)
    files = {block.partition("\n")[0].removeprefix("# "): block for block in blocks}
    assert len(files) == len(blocks)
    assert all(re.fullmatch(r"\w+/(test_\w+\.py|pytest\.ini)", name) for name in files)
    return make_suite(files)


@pytest.fixture(scope="module")
def runs(suite):
    """A folder with an ini file is a project of its own."""
    parts = [["torch_case", "torchrun_after"], ["deepspeed_style"], ["composer_style"]]
    return [suite.run("--distgpu-torch-suites", *folders, dynamo=True) for folders in parts]


@pytest.fixture(scope="module")
def outcomes(runs):
    """By whole id, since tests in different files have one name."""
    return {
        report["nodeid"]: report["outcome"]
        for run in runs
        for report in run.reports
        if report["when"] == "call" or report["outcome"] != "passed"
    }


@pytest.mark.parametrize("nodeid", OUTCOMES)
def test_a_snippet_for_plain_pytest(runs, outcomes, nodeid):
    assert outcomes.get(nodeid) == OUTCOMES[nodeid], "".join(run.output for run in runs)


def test_every_test_is_listed(outcomes):
    assert set(outcomes) == set(OUTCOMES)


def test_the_snippet_for_torchrun(suite):
    suite.run("--distgpu-unmarked=2", "torchrun_before").assert_all_passed(1)
