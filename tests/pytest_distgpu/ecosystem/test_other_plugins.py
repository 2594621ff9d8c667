"""Each plugin is the real one, and all are loaded together, as in a real project."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


STATUSES = {
    "test_timeout": "failed",
    "test_rerun": "passed",
    "test_no_rerun": "failed",
    "test_randomly": "passed",
    "test_mock": "passed",
    "test_asyncio": "passed",
    "test_asyncio_fails": "failed",
    "test_same_examples": "passed",
    "test_shrinks": "failed",
    "test_fails_before_a_collective": "failed",
    "test_async_examples": "failed",
    "test_ranks_part": "failed",
    "TestMachine::runTest": "failed",
}


@pytest.fixture(scope="module", params=["auto", "fresh"])
def run(make_suite, request):
    suite = make_suite(SUITES / "other_plugins.py")
    del suite.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    suite.env["PYTEST_PLUGINS"] = "suite_recorder"
    return suite.run(f"--distgpu-start={request.param}", "--timeout=120", "--strict-markers")


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_every_test_is_listed(run):
    assert set(run.tests) == set(STATUSES), run.output


def test_the_summary(run):
    assert "8 failed, 5 passed" in run.output
    assert " 2 rerun" in run.output
    assert "start: fork" in run.output or "start: fresh (--distgpu-start=fresh)\n" in run.output


def test_the_timeout_plugins_limit_gives_our_report(run):
    assert run["test_timeout"].message.startswith("timed out after 2 s: rank 1 still running")


def test_hypothesis_shrinks_on_the_rank_at_fault(run):
    test = run["test_shrinks"]
    assert test.message.startswith("rank 1: AssertionError: assert (1 == 0 or 10 < 10)")
    assert "n=10," in test.text


def test_hypothesis_does_not_deadlock(run):
    test = run["test_fails_before_a_collective"]
    assert test.text.startswith("rank 1 failed")
    assert "assert (1 == 0 or" in test.message


def test_a_state_machine_is_refused(run):
    assert "draw a list of steps with @given" in run["TestMachine::runTest"].text


def test_an_async_hypothesis_test_runs(run):
    assert "assert 10 < 10" in run["test_async_examples"].message


def test_ranks_that_draw_different_values_are_refused(run):
    assert "the ranks drew different values" in run["test_ranks_part"].text
