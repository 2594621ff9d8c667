"""One run under two real torchrun agents, looked at from many sides."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITES = Path(__file__).parent / "suites"


STATUSES = {
    "test_places[ws1]": "passed",
    "test_places[ws2]": "passed",
    "test_places[ws3]": "passed",
    "test_own_group[0]": "passed",
    "test_own_group[1]": "passed",
    "TestCase::test_case": "passed",
    "test_per_machine": "passed",
    "test_plain": "passed",
    "test_floods": "passed",
    "test_rerun": "passed",
    "test_last_is_local": "passed",
    "test_second_module": "passed",
    "test_fails_remotely": "failed",
    "test_crashes_remotely": "failed",
    "test_mismatch": "failed",
    "test_hangs_remotely": "failed",
    "test_debugger": "failed",
    "test_setup_error": "error in setup",
    "test_skipped_there": "skipped",
    "test_unpicklable": "failed",
    "test_other_size": "failed",
    "test_teardown_error": "error in teardown",
    "test_second_ends_locally": "error in teardown",
}


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite(SUITES / "spanning")


@pytest.fixture(scope="module")
def runs(suite, run_nodes):
    files = ("--junitxml=report.xml", "--log-file=log", "--basetemp=base")
    coverage = ("-p", "pytest_cov", "--cov=.", "--cov-report=json")
    return run_nodes(suite, *files, *coverage, "-p", "pytest_rerunfailures")


@pytest.fixture(scope="module")
def leader(runs):
    return runs[0]


@pytest.fixture(scope="module")
def node_1(machines):
    return f"node 1 ({machines[1].host})"


@pytest.mark.parametrize("name", STATUSES)
def test_status(leader, name):
    assert leader[name].status == STATUSES[name], leader[name].text


def test_every_test_is_listed(leader):
    assert set(leader.tests) == set(STATUSES), leader.output


@pytest.mark.parametrize(
    "size, places",
    [
        (1, [[0, 0, 0, 0, 0, 1, 1, 1]]),
        (2, [[0, 0, 0, 0, 0, 1, 2, 2], [1, 1, 0, 1, 1, 1, 2, 2]]),
        (3, [[0, 0, 0, 0, 0, 2, 3, 2], [0, 1, 1, 0, 0, 2, 3, 2], [1, 2, 0, 1, 1, 1, 3, 2]]),
    ],
)
def test_ranks_get_torchruns_variables(leader, size, places):
    printed = leader[f"test_places[ws{size}]"].sections["Captured stdout rank 0 call"]
    assert json.loads(printed) == places


@pytest.mark.parametrize(
    "test, says",
    [
        ("test_fails_remotely", ["rank 1 failed", "assert [1] == [0]", "At index 0 diff"]),
        ("test_crashes_remotely", ["rank 1: killed by SIGSEGV", "test_it.py"]),
        ("test_mismatch", ["int32", "float32"]),
        ("test_hangs_remotely", ["timed out after 3 s", "rank 1 still running", "stuck"]),
        ("test_debugger", ["the debugger needs pytest's terminal"]),
    ],
)
def test_a_remote_rank_is_reported_like_a_local_one(leader, test, says):
    assert [words for words in says if words not in leader[test].text] == [], leader[test].text


@pytest.mark.parametrize(
    "test, says",
    [
        ("test_setup_error", ["FileNotFoundError: no data here", "looked everywhere"]),
        ("test_skipped_there", ["no such device"]),
        ("test_unpicklable", ["fixture 'lock'", "per_rank"]),
        ("test_other_size", ["its world size is 3, and node 0's 2"]),
        ("test_teardown_error", ["left a mess"]),
        ("test_second_ends_locally", ["left a module's mess"]),
    ],
)
def test_trouble_in_a_followers_pytest_names_the_node(leader, node_1, test, says):
    text = leader[test].text
    assert [words for words in (node_1, *says) if words not in text] == [], text


def test_output_crosses(leader):
    sections = leader["test_fails_remotely"].sections
    assert sections["Captured stdout rank 1 call"] == "café from 1\n"


def test_warnings_cross(leader):
    assert "UserWarning: warned on node 1" in leader.output


def test_logs_cross(leader, suite):
    assert "logged on 1" in leader["test_fails_remotely"].sections["Captured log rank 1 call"]
    log = (suite.path / "log").read_text()
    assert (log.count("logged on 0"), log.count("logged on 1")) == (1, 1)


def test_output_above_the_stores_limit_crosses(leader):
    assert leader["test_floods"].sections["Captured stdout rank 1 call"].endswith("x the end\n")


def test_fixtures_end_with_their_scope_on_every_node(leader, suite):
    assert (suite.path / "events").read_text().splitlines() == [
        *("0 up test_it", "1 up test_it", "1 down test_it", "0 down test_it"),
        *("0 up test_second", "1 up test_second", "1 down test_second", "0 down test_second"),
    ]


def test_only_node_0_reports(runs, suite, machines):
    leader, follower = runs
    assert "spanned 2 nodes" in leader.output and "start: fork" in leader.output
    assert "test_" not in follower.output and "=== test session" not in follower.output
    assert f"tests; the report is on node 0 ({machines[0].host})" in follower.output
    assert (leader.code, follower.code) == (1, 1)
    junit = ElementTree.parse(suite.path / "report.xml").find("testsuite")
    assert (junit.get("failures"), junit.get("errors")) == ("7", "3")
    assert len(json.loads((suite.path / ".pytest_cache/v/cache/lastfailed").read_text())) == 10


def test_coverage_includes_remote_ranks(leader, suite):
    files = json.loads((suite.path / "coverage.json").read_text())["files"]
    line = leader.line("remote", "test_second.py")
    assert line in files["test_second.py"]["executed_lines"]


def test_a_suite_written_for_torchrun(make_suite, run_nodes):
    suite = make_suite(SUITES / "for_torchrun.py")
    leader, follower = run_nodes(suite, "--distgpu-unmarked=4", torchrun=False)
    leader.assert_all_passed(1)
    assert follower.code == 0
