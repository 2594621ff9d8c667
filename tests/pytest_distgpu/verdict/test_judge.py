"""`judge`, on records that are written by hand."""

import signal

import pytest

from pytest_distgpu._core import stacks
from pytest_distgpu._core.messages import PHASES, Error, Exited, Finished, Frame, PhaseDone
from pytest_distgpu._verdict.judge import judge
from pytest_distgpu._verdict.records import RankRecord, Run


def ended(*phases, code=0):
    """A rank that came to its end. The phases that are not given passed."""
    done = {phase: PhaseDone(phase, "passed") for phase in PHASES}
    done |= {phase.phase: phase for phase in phases}
    return RankRecord(0, done, Finished(), Exited(code))


def died(code, **fields):
    return RankRecord(0, {"setup": PhaseDone("setup", "passed")}, exited=Exited(code), **fields)


def failed(message="wrong", phase="call", line=7, stranded=False, xfail=None):
    frames = (Frame("test_it.py", line, "test"),)
    error = Error("builtins", "AssertionError", message, "a traceback", frames, stranded)
    return PhaseDone(phase, "failed", error=error, xfail=xfail)


SKIPPED = PhaseDone("call", "skipped", reason="no data")


def verdicts(*records, order=()):
    for rank, record in enumerate(records):
        record.rank = rank
    for position, rank in enumerate(order):
        records[rank].trouble_order = position
    return judge(Run(list(records), None))


def summaries(verdict):
    return [cause.summary for cause in verdict.causes]


def test_all_ranks_pass():
    assert [verdict.outcome for verdict in verdicts(ended(), ended())] == ["passed", "passed"]


def test_failure_outranks_skip():
    assert summaries(verdicts(ended(SKIPPED), ended(failed()))[0]) == ["rank 1: wrong"]


def test_skip_outranks_pass_and_names_the_rank():
    verdict, _ = verdicts(ended(), ended(SKIPPED))
    assert (verdict.outcome, summaries(verdict)) == ("skipped", ["rank 1: no data"])


@pytest.mark.parametrize(
    "record, words",
    [
        (lambda: died(0), "exited with code 0 before the test ended"),
        (lambda: died(-signal.SIGSEGV), "killed by SIGSEGV"),
        (lambda: died(-signal.SIGKILL), "killed by SIGKILL (out of memory?)"),
        (lambda: ended(code=3), "exited with code 3 on the way out"),
    ],
)
def test_a_death_is_named(record, words):
    assert summaries(verdicts(ended(), record())[0]) == [f"rank 1: {words}"]


def test_a_rank_that_we_stopped_never_passes():
    verdict, _ = verdicts(ended(), died(-signal.SIGKILL, stopped=True))
    assert (verdict.outcome, summaries(verdict)) == ("failed", ["rank 1 did not finish"])


def test_equal_failures_merge():
    verdict, _ = verdicts(ended(failed()), ended(failed()), ended(), ended(failed()))
    assert summaries(verdict) == ["ranks 0-1, 3: wrong"]


def test_the_earliest_failure_leads():
    verdict, _ = verdicts(ended(failed("late")), ended(failed("early", line=3)), order=[1, 0])
    assert summaries(verdict) == ["rank 1: early", "rank 0: late"]


def test_a_failure_that_no_xfail_covers_leads():
    known = failed("known", line=3, xfail="a bug")
    verdict, _ = verdicts(ended(known), ended(failed("new")), order=[0, 1])
    assert summaries(verdict) == ["rank 1: new", "rank 0: known"]


def test_a_stranded_rank_is_a_note_even_if_it_was_first():
    verdict, _ = verdicts(ended(failed("closed", stranded=True)), died(9), order=[0, 1])
    assert [cause.ranks for cause in verdict.causes] == [(1,)]
    assert verdict.notes == ("rank 0: stranded at test_it.py:7 when a peer went away",)


def test_a_stranded_rank_is_the_cause_if_there_is_no_other():
    verdict, _ = verdicts(ended(failed("closed", stranded=True)), ended())
    assert (verdict.outcome, summaries(verdict)) == ("failed", ["rank 0: closed"])


def test_an_error_in_teardown_is_reported_there():
    test, teardown = verdicts(ended(failed(phase="teardown")), ended())
    assert (test.outcome, summaries(teardown)) == ("passed", ["rank 0: wrong"])


def test_an_error_in_teardown_that_cut_a_peer_short_fails_the_test():
    test, teardown = verdicts(ended(failed(phase="teardown")), died(-9, stopped=True))
    assert (summaries(test), teardown.outcome) == (["rank 0: wrong"], "passed")


@pytest.mark.parametrize("passed, outcome", [(0, "failed"), (1, "passed"), (2, "failed")])
def test_an_expected_death_must_come_in_the_body(passed, outcome):
    phases = {phase: PhaseDone(phase, "passed") for phase in PHASES[:passed]}
    dead = RankRecord(1, phases, exited=Exited(-signal.SIGABRT))
    assert judge(Run([ended(), dead], None, expect_crash=frozenset({1})))[0].outcome == outcome


def test_a_stack_starts_where_the_rank_does():
    entry = Frame(stacks.as_rank.__code__.co_filename, 1, stacks.as_rank.__name__)
    before, after = Frame("run_tests.py", 3, "<module>"), Frame("test_it.py", 7, "test")
    verdict, _ = verdicts(died(-signal.SIGSEGV, stack=(before, entry, after)))
    assert verdict.causes[0].text == "  test_it.py:7: in test"
