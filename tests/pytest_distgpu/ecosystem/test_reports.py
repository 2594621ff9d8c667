"""pytest's reports and selection options, with ranks behind them."""

import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


SUBTESTS = {
    "test_fixture": ["passed", "failed", "skipped"],
    "TestCase::test": ["failed", "passed"],
    "test_two_errors": ["failed"],
    "test_victim": [],
}


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite(SUITES / "reported.py")


@pytest.fixture(scope="module")
def run(suite):
    return suite.run(
        *("--junitxml=out.xml", "-o", "junit_logging=all", "-o", "junit_family=xunit1"),
        *("-l", "--durations=1", "--setup-show", "--strict-markers"),
        *("--log-cli-level=INFO", "--log-file=out.log"),
    )


@pytest.fixture(scope="module")
def junit(run):
    return {c.get("name"): c for c in ElementTree.parse(run.path / "out.xml").iter("testcase")}


def test_junit_has_one_case_for_each_test(junit):
    assert list(junit) == ["test_passes", "test_fails", "test_crashes", "test_last"]


def test_junit_holds_a_failure_and_its_output(junit):
    message = junit["test_fails"].find("failure").get("message")
    assert message.startswith("rank 1: AssertionError: <cause>")
    assert "]]><b>" in junit["test_fails"].find("system-out").text


def test_junit_holds_a_crash(junit):
    assert "rank 1: killed by SIGABRT" in junit["test_crashes"].find("failure").get("message")


def test_junit_merges_properties(junit):
    properties = [(p.get("name"), p.get("value")) for p in junit["test_passes"].iter("property")]
    assert properties == [("same", "<&>"), ("rank", "0"), ("rank", "1")]


def test_warnings_are_merged(run):
    assert "UserWarning: mind the gap" in run.output
    assert " 1 warning in " in run.output


def test_locals(run):
    assert "hidden     = 'local value'" in run["test_fails"].text


def test_the_duration_is_the_slowest_ranks(run):
    assert run["test_passes"].reports[1]["duration"] >= 0.25


@pytest.mark.parametrize(
    "words",
    [
        "SETUP    M shared [pytest process]",
        "SETUP    F own [ranks 0-1]",
        "TEARDOWN F own [ranks 0-1]",
    ],
)
def test_setup_show_says_where(run, words):
    assert words in run.output


def test_logs(suite, run):
    assert "logged by 1" in run["test_passes"].sections["Captured log rank 1 call"]
    for text in (run.output, (suite.path / "out.log").read_text()):
        assert f"[rank 1] WARNING  root:test_it.py:{run.line('log')} logged by 1" in text


def test_last_failed_and_exit_first(suite, run):
    again = suite.run("--lf", "-x", "--tb=line", "--distgpu-start=fresh")
    assert again.statuses == {"test_fails": "failed"}
    assert f"test_it.py:{again.line('assert')}: rank 1: AssertionError" in again.output


def test_stepwise(make_suite):
    suite = make_suite(SUITES / "reported.py")
    assert list(suite.run("--sw").tests) == ["test_passes", "test_fails"]
    run = suite.run("--sw", "--tb=native")
    assert list(run.tests) == ["test_fails"]
    assert "Traceback (most recent call last)" in run.output


@pytest.mark.parametrize("option", ["--collect-only", "--setup-plan"])
def test_collecting_starts_nothing(make_suite, option):
    conftest = "import sys\ndef pytest_unconfigure(): print('torch' in sys.modules)"
    suite = make_suite({"test_it.py": SUITES / "reported.py", "conftest.py": conftest})
    run = suite.run(option, cold=True)
    assert (run.code, run.output.splitlines()[-1]) == (0, "False")


@pytest.fixture(scope="module")
def with_subtests(make_suite):
    if pytest.version_tuple < (9,):
        pytest.skip("subtests came with pytest 9")
    run = make_suite(SUITES / "subtests.py").run("-v")
    assert list(run.tests) == list(SUBTESTS), run.output
    return run


def subtests_of(run, name):
    return [r for r in run.reports if r["subtest"] and r["nodeid"] == f"test_it.py::{name}"]


@pytest.mark.parametrize("name", SUBTESTS)
def test_each_subtest_has_one_outcome(with_subtests, name):
    assert with_subtests[name].status == "failed"
    assert [report["outcome"] for report in subtests_of(with_subtests, name)] == SUBTESTS[name]


def test_a_subtest_names_its_rank(with_subtests):
    failed = subtests_of(with_subtests, "test_fixture")[1]
    assert failed["message"] == "rank 1: assert (1, 1) != (1, 1)"


def test_a_subtest_shows_the_errors_of_both_ranks(with_subtests):
    (report,) = subtests_of(with_subtests, "test_two_errors")
    assert "rank 0 failed" in report["text"]
    assert "E           ValueError" in report["text"].partition("rank 1 failed")[2]


def test_a_rank_stranded_in_a_subtest_is_not_blamed(with_subtests):
    assert with_subtests["test_victim"].message == "rank 1: assert 1 == 0"
