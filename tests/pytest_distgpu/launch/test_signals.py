"""Ctrl-C ends a run as it does in a plain test, and Ctrl-Z costs a test no time."""

import os
import signal
import time
from pathlib import Path

import pytest

from pytest_distgpu._core.clock import Stopwatch

SUITES = Path(__file__).parent / "suites"


@pytest.fixture(scope="module")
def interrupted(make_suite):
    runs = {}

    def run(name):
        if name not in runs:
            suite = make_suite(SUITES / "interrupted.py")
            os.mkfifo(suite.path / "ready")
            process = suite.start("test_it.py::test_earlier", f"test_it.py::{name}")
            (suite.path / "ready").read_text()
            process.send_signal(signal.SIGINT)
            runs[name] = suite.finish(process)
        return runs[name]

    return run


@pytest.mark.parametrize(
    "name", ["test_setup", "test_call", "test_teardown", "test_fixture_in_pytest", "test_deaf"]
)
def test_ctrl_c_keeps_the_earlier_reports(interrupted, name):
    run = interrupted(name)
    assert run.code == pytest.ExitCode.INTERRUPTED, run.output
    assert "AssertionError: to be read after Ctrl-C" in run.output


@pytest.mark.parametrize("name", ["test_setup", "test_call"])
def test_ranks_tear_their_fixtures_down(interrupted, name):
    assert len(list(interrupted(name).path.glob("torn-down-*"))) == 2


def test_the_report_says_where_the_ranks_were(interrupted):
    run = interrupted("test_deaf")
    assert f"KeyboardInterrupt: rank 0 at test_it.py:{run.line('sleep')}; rank 1 at" in run.output


def test_a_stop_that_outlasts_the_timeout_does_not_fail_the_test(make_suite):
    suite = make_suite(SUITES / "stopped.py")
    for name in ("ready", "go"):
        os.mkfifo(suite.path / name)
    process = suite.start(cold=True)  # SIGSTOP cannot be passed on to a fork
    (suite.path / "ready").read_text()
    process.send_signal(signal.SIGSTOP)
    time.sleep(3.2)
    (suite.path / "go").write_text("")
    process.send_signal(signal.SIGCONT)
    suite.finish(process).assert_all_passed(1)


def test_a_stopwatch_counts_a_long_gap_as_a_short_one():
    stopwatch = Stopwatch(iter([0, 0.25, 3600, 3600.25, 3600.5]).__next__)
    readings = [stopwatch.read(), stopwatch.read(), stopwatch.read(paused=True), stopwatch.read()]
    assert readings == [0.25, 0.75, 0.75, 1.0]
