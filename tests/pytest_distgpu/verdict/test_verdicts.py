"""How the outcomes of several ranks become one."""

import os
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


STATUSES = {
    "test_same_failure": "failed",
    "test_two_failures": "failed",
    "test_failure_outranks_skip": "failed",
    "test_all_skip": "skipped",
    "test_victims": "failed",
    "test_own_connection_error": "failed",
    "test_xfail_on_one_rank": "xfailed",
    "test_strict_xpass": "failed",
    "test_xpass": "xpassed",
    "test_xfail_ignores_victims": "xfailed",
    "test_xfail_other_exception": "failed",
    "test_xfail_other_crash": "failed",
    "test_xfail_crash": "xfailed",
    "test_imperative_xfail": "xfailed",
    "test_imperative_xfail_hides_no_failure": "failed",
    "test_mark_added_in_rank": "xfailed",
    "test_failing_ranks_finish_their_teardown": "failed",
    "test_late_failure": "failed",
    "test_child_runs_on_into_the_harness": "failed",
    "test_thread_crashes_after_the_test": "failed",
    "test_exit_handler_runs": "passed",
    "test_output": "failed",
    "test_flood": "failed",
    "test_output_before_a_crash": "failed",
    "test_log_before_a_crash": "failed",
    "test_one_line_two_messages": "failed",
    "test_logs_from_a_signal_handler": "passed",
    "test_no_gpu": "failed",
    "TestUnittest::test_expected": "xfailed",
    "TestUnittest::test_unexpected": "failed",
}


@pytest.fixture(scope="module", params=["auto", "fresh"])
def run(make_suite, request):
    return make_suite(SUITES / "verdicts.py").run(f"--distgpu-start={request.param}")


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_every_test_is_listed(run):
    assert set(run.tests) == set(STATUSES), run.output


def test_identical_failures_merge(run):
    test = run["test_same_failure"]
    assert test.message == "ranks 0-3: assert 1 == 2"
    assert test.text.count(">       assert 1 == 2") == 1


def test_different_failures_are_all_shown(run):
    text = run["test_two_failures"].text
    assert "KeyError: 'zero'" in text
    assert "ValueError: one" in text


def test_victims_get_one_line_after_the_cause(run):
    lines = run["test_victims"].text.splitlines()
    assert lines[0].startswith("rank 1 failed at test_it.py:")
    assert any(line.startswith("E       assert 1 != 1") for line in lines)
    assert any(line.startswith(("ranks 0, 2: stranded", "rank 2: st")) for line in lines[-4:])
    assert "c10d_logger" not in str(run["test_victims"].sections)


def test_a_skip_of_all_ranks_keeps_its_reason_and_line(run):
    assert f"test_it.py', {run.line('all skip')}, 'Skipped: nowhere'" in run["test_all_skip"].text


def test_the_unexpected_failure_leads(run):
    assert run["test_xfail_other_exception"].message == "rank 1: ValueError"


@pytest.mark.parametrize(
    "name, text",
    [
        ("test_failing_ranks_finish_their_teardown", "torn down\n"),
        ("test_exit_handler_runs", "handled\n"),
    ],
)
def test_teardown_and_exit_handlers_run(run, name, text):
    assert run[name].sections["Captured stdout rank 1 teardown"] == text


@pytest.mark.parametrize("rank", [0, 1])
def test_output_is_kept_by_rank(run, rank):
    sections = run["test_output"].sections
    stdout = sections[f"Captured stdout rank {rank} call"]
    assert stdout.startswith(f"python {rank}\nfrom C\nfrom a child\n")
    assert sections[f"Captured stderr rank {rank} call"] == f"error {rank}\n"


def test_output_is_capped(run):
    stdout = run["test_flood"].sections["Captured stdout rank 0 call"]
    assert (stdout[:4], stdout[-5:]) == ("HEAD", "TAIL\n")
    assert f"{5_000_009 - 2 * 65536:,} bytes of output cut" in stdout


def test_output_survives_a_crash(run):
    assert "last words" in run["test_output_before_a_crash"].sections.values()


def test_logs_survive_a_crash(run):
    log = run["test_log_before_a_crash"].sections["Captured log rank 1 call"]
    assert (log.split()[0], log.endswith("rank 1 gives up")) == ("ERROR", True)


def test_a_second_failure_at_one_line_shows_what_differs(run):
    test = run["test_one_line_two_messages"]
    other = 1 - int(test.text.split()[1])
    assert f"rank {other} failed at the same line: shard {other} is stale" in test.text


def test_a_cpu_rank_that_reaches_for_a_gpu_is_told_why_it_has_none(run):
    assert "Put tensors on with_comms.device" in run["test_no_gpu"].text


def test_output_streams_with_a_rank_prefix(make_suite):
    suite = make_suite(SUITES / "streaming.py")
    os.mkfifo(suite.path / "go")
    process = suite.start("-s")
    assert any("[rank 1] né 1" in line.decode() for line in process.stdout)
    (suite.path / "go").write_text("")  # the test cannot end before we have seen its line
    assert b"[rank 1] unfinished\n" in process.stdout.read()
    assert process.wait() == 0
