"""pytest's reports and selection options, with ranks behind them."""

import xml.etree.ElementTree as ElementTree

import pytest

SOURCE = """
import logging, os, time, warnings, pytest

pytestmark = pytest.mark.world_size(2)

@pytest.fixture(scope="module")
def shared(): return 1

@pytest.fixture
def own(): return 2

def test_passes(shared, own, record_property, rank):
    record_property("same", "<&>")
    record_property("rank", rank)
    warnings.warn("mind the gap")
    logging.warning("logged by %d", rank)
    time.sleep(0.3 * rank)

def test_fails(rank):
    hidden = "local" + " value"
    os.write(1, b"\\x00\\xff]]><b>\\x1b[0m")
    assert rank == 0, "<cause> \\x00"

def test_crashes(rank):
    if rank:
        os.abort()

def test_last(): pass
"""


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite(SOURCE)


@pytest.fixture(scope="module")
def run(suite):
    return suite.run(
        *("--junitxml=out.xml", "-o", "junit_logging=all", "-o", "junit_family=xunit1"),
        *("-l", "--durations=1", "--setup-show", "--strict-markers"),
        *("--log-cli-level=INFO", "--log-file=out.log"),
    )


def test_junit(suite, run):
    cases = {c.get("name"): c for c in ElementTree.parse(suite.path / "out.xml").iter("testcase")}
    assert list(cases) == ["test_passes", "test_fails", "test_crashes", "test_last"]
    message = cases["test_fails"].find("failure").get("message")
    assert message.startswith("rank 1: AssertionError: <cause>")
    assert "]]><b>" in cases["test_fails"].find("system-out").text
    assert "rank 1: killed by SIGABRT" in cases["test_crashes"].find("failure").get("message")
    properties = [(p.get("name"), p.get("value")) for p in cases["test_passes"].iter("property")]
    assert properties == [("same", "<&>"), ("rank", "0"), ("rank", "1")]


def test_warnings_are_merged(run):
    assert "UserWarning: mind the gap" in run.output
    assert " 1 warning in " in run.output


def test_locals_and_durations(run):
    assert "hidden     = 'local value'" in run["test_fails"].text
    assert run["test_passes"].reports[1]["duration"] >= 0.25


def test_setup_show_says_where(run):
    assert "SETUP    M shared [pytest process]" in run.output
    assert "SETUP    F own [ranks 0-1]" in run.output
    assert "TEARDOWN F own [ranks 0-1]" in run.output


def test_logs(suite, run):
    assert "logged by 1" in run["test_passes"].sections["Captured log rank 1 call"]
    for text in (run.output, (suite.path / "out.log").read_text()):
        assert "[rank 1] WARNING  root:test_it.py:16 logged by 1" in text


def test_last_failed_and_exit_first(suite, run):
    again = suite.run("--lf", "-x", "--tb=line", "--distgpu-start=fresh")
    assert again.statuses == {"test_fails": "failed"}
    assert "test_it.py:22: rank 1: AssertionError" in again.output


def test_stepwise(make_suite):
    suite = make_suite(SOURCE)
    assert list(suite.run("--sw").tests) == ["test_passes", "test_fails"]
    run = suite.run("--sw", "--tb=native")
    assert list(run.tests) == ["test_fails"]
    assert "Traceback (most recent call last)" in run.output


def test_collecting_starts_nothing(make_suite):
    conftest = "import sys\ndef pytest_unconfigure(): print('torch' in sys.modules)"
    suite = make_suite({"test_it.py": SOURCE, "conftest.py": conftest})
    for option in ("--collect-only", "--setup-plan"):
        run = suite.run(option)
        assert (run.code, run.output.splitlines()[-1]) == (0, "False")


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests(make_suite):
    run = make_suite("""
        import pytest
        from pytest_distgpu.testcase import DistributedTestCase

        def test_fixture(with_comms, subtests, rank):
            for i in range(3):
                with subtests.test(i=i):
                    assert (i, rank) != (1, 1)
                    if i == 2:
                        pytest.skip("no")

        class TestCase(DistributedTestCase):
            def test(self):
                for i in range(2):
                    with self.subTest(i=i):
                        self.assertNotEqual((i, self.rank), (0, 1))

        def test_two_errors(with_comms, subtests, rank):
            with subtests.test():
                raise [KeyError, ValueError][rank]

        def test_victim(with_comms, subtests, rank):
            assert rank == 0
            with subtests.test():
                with_comms.group.barrier().wait()
    """).run("-v")
    assert list(run.statuses.values()) == ["failed"] * 4
    subtests = [report for report in run.reports if report["subtest"]]
    outcomes = [report["outcome"] for report in subtests]
    assert outcomes == ["passed", "failed", "skipped", "failed", "passed", "failed"]
    assert "rank 0 failed" in subtests[-1]["text"]
    assert "E           ValueError" in subtests[-1]["text"].partition("rank 1 failed")[2]
    assert run["test_victim"].message == "rank 1: assert 1 == 0"
    assert subtests[1]["message"] == "rank 1: assert (1, 1) != (1, 1)"
