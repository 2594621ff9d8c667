"""The supervisor's timing rules, with scripted ranks and a clock that only the script moves."""

import dataclasses
import heapq
import itertools
import re
import signal

import pytest

from pytest_distgpu._check.log_format import Call, encode
from pytest_distgpu._core import messages as m
from pytest_distgpu._core.policy import Policy
from pytest_distgpu._launch import local
from pytest_distgpu._launch.devices.choice import Placement
from pytest_distgpu._launch.plan import Host, LaunchPlan
from pytest_distgpu._launch.supervisor import Supervisor
from pytest_distgpu._verdict.judge import judge

ERROR = m.Error("builtins", "AssertionError", "AssertionError: wrong", "a traceback")
STACK = (m.Frame("test_it.py", 7, "test"),)
CALLS = {
    "passed": m.PhaseDone("call", "passed"),
    "failed": m.PhaseDone("call", "failed", error=ERROR),
    "skipped": m.PhaseDone("call", "skipped", reason="no"),
    "xfailed": m.PhaseDone("call", "failed", error=ERROR, xfail="known"),
    "stranded": m.PhaseDone("call", "failed", error=dataclasses.replace(ERROR, stranded=True)),
}
WORKING, WAITING, FROZEN = "working", "waiting", "frozen"


def snapshot(now, doing):
    """A rank may also be doing "handle" or "store": busy in such a place that may need peers."""
    if doing in (WORKING, WAITING):
        return m.Snapshot(STACK, now * (doing == WORKING), False, doing == WAITING, ())
    return m.Snapshot(STACK, now, True, doing == "handle", (), doing)


def logged(op, group="g", members=(0, 1, 2), **fields):
    return m.Logged(f"=0 {encode(Call(group, members, op, **fields))}\n0")


class Script(Host):
    """Ranks that do what they are told, when they are told, and answer as real ones do."""

    def __init__(self, size=2, start=0.0):
        self.size, self.now, self.sent = size, 0.0, []
        self._events, self._order = [], itertools.count()
        self._doing, self._dead = [WORKING] * size, set()
        self.hangs_closing = set()
        self.dump = (m.Frame("test_it.py", 9, "in_c"),)
        self.dump_takes = 0.05
        for rank in range(size):
            self.at(start, rank, m.Started(), m.PhaseDone("setup", "passed"))

    def at(self, when, rank, *events):
        """An event is a message, a function to call, or what the rank does from then on."""
        for event in events:
            heapq.heappush(self._events, (when, next(self._order), rank, event))
        return self

    def ends(self, when, rank, outcome="passed", teardown=0.0, reusable=False):
        self.at(when, rank, CALLS[outcome])
        done = m.PhaseDone("teardown", "passed")
        return self.at(when + teardown, rank, done, m.Finished(reusable=reusable))

    def watch(self, timeout=300, check=False, gpus=0, **fields):
        placement = Placement("cuda", "nccl", gpus) if gpus else Placement("cpu", "gloo", 0)
        plan = LaunchPlan("test", self.size, placement, b"", timeout, check=check, **fields)
        self.result = Supervisor(self, plan, self, clock=lambda: self.now).watch()
        self.records = self.result.run.ranks
        return judge(self.result.run)[0]

    def when(self, rank, kind):
        """The time at which `rank` was first sent such a message, or None."""
        return next((t for t, r, sent in self.sent if r == rank and isinstance(sent, kind)), None)

    def poll(self, timeout):
        assert self.now < 1000, "the supervisor never ended"
        following = self._events[0][0] if self._events else float("inf")
        self.now = max(self.now, min(self.now + timeout, following))
        events = []
        while self._events and self._events[0][0] <= self.now:
            *_, rank, event = heapq.heappop(self._events)
            if callable(event):
                event()
            elif isinstance(event, str):
                self._doing[rank] = event
            elif rank not in self._dead:
                events.append((rank, event))
                self._dead |= {rank} if isinstance(event, m.Exited) else set()
        return events

    def send(self, rank, message, fds=()):
        self.sent.append((self.now, rank, message))
        if isinstance(message, m.Probe) and self._doing[rank] != FROZEN:
            self.at(self.now, rank, snapshot(self.now, self._doing[rank]))
        elif isinstance(message, m.DumpStack):
            self.at(self.now + self.dump_takes, rank, m.Stack(self.dump))
        elif isinstance(message, m.Kill):
            self.at(self.now, rank, m.Exited(-signal.SIGKILL))
        elif isinstance(message, m.Release) and rank in self.hangs_closing:
            self.at(self.now, rank, m.Closing())
        elif isinstance(message, m.Release):
            self.at(self.now, rank, m.PhaseDone("exit", "passed"), m.Exited(0))

    def fixture(self, wanted):
        self.now += 50
        return m.FixtureValue(b"")

    def lend_terminal(self):
        return 0, 1


def test_a_finished_rank_waits_at_the_gate_for_its_peers():
    script = Script().ends(1, 0).ends(20, 1)
    assert script.watch().outcome == "passed"
    assert script.when(0, m.Release) == script.when(1, m.Release) == 20


def test_the_gate_opens_for_a_peer_that_waits_in_vain():
    script = Script().ends(1, 0).at(5, 1, WAITING).ends(20, 1)
    assert script.watch().outcome == "passed"
    assert 5.4 <= script.when(0, m.Release) < 6


def test_peers_are_stopped_after_the_grace_period():
    script = Script().ends(1, 0, "failed").ends(20, 1)
    verdict = script.watch()
    assert 2.2 <= script.when(1, m.Kill) < 2.4
    assert verdict.notes == ("rank 1: stopped at test_it.py:7",)


def test_a_second_failure_within_the_grace_period_is_seen():
    script = Script().ends(1, 1, "failed").at(2, 0, m.Exited(-signal.SIGSEGV))
    assert [cause.ranks for cause in script.watch().causes] == [(1,), (0,)]


def test_a_failed_rank_may_take_its_time_over_teardown():
    script = Script().ends(1, 0, "failed", teardown=30).ends(1, 1)
    assert script.watch().outcome == "failed"
    assert (script.when(0, m.Kill), script.when(0, m.Release)) == (None, 31)


def test_a_failed_rank_whose_teardown_waits_for_peers_is_stopped():
    script = Script().ends(1, 0, "failed", teardown=30).at(1, 0, WAITING).ends(1, 1)
    assert script.watch().causes[0].summary == "rank 0: AssertionError: wrong"
    assert script.when(0, m.Kill) < 2.4


def test_the_timeout_runs_from_when_all_ranks_have_started():
    script = Script(start=40).ends(41, 0)
    verdict = script.watch(timeout=5)
    assert 45 <= script.when(1, m.Kill) < 45.2
    assert verdict.causes[0].summary == "timed out after 5 s: rank 1 still running at test_it.py:7"
    assert script.when(0, m.Kill) is None


def test_starting_has_its_own_limit():
    verdict = Script(start=900).watch(timeout=5)
    assert verdict.causes[0].summary.startswith("timed out after 120 s starting")


@pytest.mark.parametrize("seconds", [0, 0.8])
def test_a_rank_that_cannot_answer_gives_its_stack_by_signal(seconds):
    script = Script().ends(0, 0).at(0, 1, FROZEN)
    script.dump_takes = seconds
    assert script.watch(timeout=5).causes[0].summary.endswith("still running at test_it.py:9")
    assert script.when(1, m.Kill) == pytest.approx(script.when(1, m.DumpStack) + seconds)


@pytest.mark.parametrize("dump_takes", [0, 100])
def test_a_rank_that_waited_before_it_fell_silent_elsewhere_is_blamed(dump_takes):
    script = Script().at(0, 0, WAITING).at(0, 1, WAITING).at(1, 1, FROZEN)
    script.dump = (*STACK, m.Frame(re.__file__, 9, "match"))  # from the same line of the test
    script.dump_takes = dump_takes
    summary = script.watch(timeout=5).causes[0].summary
    assert summary.endswith("rank 1 still running at test_it.py:7")


def test_a_dump_is_whole_once_it_has_stopped_growing(tmp_path, monkeypatch):
    path, answers = tmp_path / "stack", []
    path.write_text("an earlier dump")
    dump = local._Dump(str(path))
    for now, piece in [(5, ""), (6, "a thread"), (6.01, ""), (7, "the main thread"), (8, "")]:
        path.write_text(path.read_text() + piece)
        monkeypatch.setattr(local, "clock", lambda now=now: now)
        answers.append(dump.is_whole())
    assert answers == [False, False, False, False, True]


def test_what_a_peer_does_after_that_signal_is_not_reported():
    def frozen():
        return Script().at(0, 0, WAITING).at(0, 1, FROZEN)

    first = frozen()
    report = first.watch(timeout=5).causes[0].text
    released = frozen().ends(first.when(1, m.DumpStack) + 0.01, 0)
    assert released.watch(timeout=5).causes[0].text == report


def test_a_rank_that_fell_silent_in_its_wait_is_not_blamed():
    script = Script().at(0, 0, WAITING).at(1, 0, FROZEN)
    script.dump = STACK
    assert (
        script.watch(timeout=5).causes[0].summary.endswith("rank 1 still running at test_it.py:7")
    )


def test_a_fixture_of_the_pytest_process_does_not_count_against_the_timeout():
    script = Script().at(1, 0, m.WantFixture("slow", 0)).ends(53, 0).ends(53, 1)
    assert script.watch(timeout=5).outcome == "passed"
    assert script.result.run.elapsed == pytest.approx(3)


def test_time_in_the_debugger_does_not_count_against_the_timeout():
    script = Script().at(1, 0, m.WantTerminal(False)).at(100, 0, m.LeftTerminal(False))
    assert script.ends(102, 0).ends(102, 1).watch(timeout=5).outcome == "passed"


def test_quitting_the_debugger_stops_every_rank():
    script = Script().at(1, 0, m.WantTerminal(False)).at(2, 0, m.LeftTerminal(True))
    script.watch()
    assert script.result.quit
    assert [record.stopped for record in script.records] == [True, True]


def test_votes_are_answered_once_all_are_in():
    script = Script().at(1, 0, m.Vote("a")).at(3, 1, m.Vote("b")).ends(4, 0).ends(4, 1)
    script.watch()
    assert (3, 0, m.Votes(("a", "b"))) in script.sent


@pytest.mark.parametrize("reusable, kept", [(True, [True, True]), (False, [False, False])])
def test_ranks_are_kept_only_if_all_can_be(reusable, kept):
    script = Script().ends(1, 0, reusable=True).ends(1, 1, reusable=reusable)
    assert script.watch(reuse=True).outcome == "passed"
    assert [record.kept for record in script.records] == kept


@pytest.mark.parametrize(
    "fields", [{"expect_crash": frozenset({1})}, {"policy": Policy(exit_is_no_fault=True)}]
)
def test_survivors_of_an_expected_death_have_the_whole_timeout(fields):
    script = Script().at(1, 1, m.Exited(-signal.SIGKILL)).ends(200, 0)
    assert script.watch(**fields).outcome == "passed"


def test_a_rank_that_had_to_be_killed_is_no_expected_death():
    script = Script().ends(1, 0)
    verdict = script.watch(timeout=5, expect_crash=frozenset({1}))
    assert verdict.causes[0].summary.startswith("timed out after 5 s: rank 1 still running")
    assert not script.result.run.died_as_expected(script.records[1])


def test_a_lost_node_is_no_expected_death():
    script = Script().at(1, 1, m.Exited(0, "node 1 was lost")).ends(200, 0)
    verdict = script.watch(expect_crash=frozenset({1}))
    assert verdict.causes[0].summary.startswith("rank 1: node 1 was lost")


@pytest.mark.parametrize("green", ["skipped", "xfailed"])
def test_peers_run_on_while_the_outcome_would_be_green(green):
    verdict = Script().ends(1, 0, green).ends(200, 1, "failed").watch()
    assert (verdict.causes[0].ranks, verdict.causes[0].done.xfail) == ((1,), None)


@pytest.mark.parametrize("expected, failing", [(True, [(1,), (0,)]), (False, [(0,)])])
def test_peers_run_on_after_a_crash_only_if_it_is_expected(expected, failing):
    script = Script().at(1, 0, m.Exited(3)).ends(200, 1, "failed")
    assert [cause.ranks for cause in script.watch(failure_expected=expected).causes] == failing


def test_a_stranded_rank_that_speaks_first_does_not_start_the_grace_period():
    script = Script(3).ends(1, 1, "stranded").at(1.1, 0, m.Exited(3)).ends(200, 2, "failed")
    assert script.watch(failure_expected=True).causes[0].ranks == (2,)


def test_the_grace_period_runs_from_the_first_real_failure():
    script = Script(3).ends(1, 0, "skipped").ends(50, 1, "failed").ends(200, 2)
    script.watch()
    assert 51.2 <= script.when(2, m.Kill) < 51.4


def test_a_rank_that_skipped_keeps_its_sockets_for_its_peers_last_calls():
    script = Script().ends(1, 0, "skipped").ends(20, 1)
    assert script.watch().causes[0].summary == "rank 0: no"
    assert script.when(0, m.Release) == 20


def test_a_peer_that_waits_for_a_rank_that_skipped_is_stopped_and_the_reason_says_so():
    script = Script().ends(1, 0, "skipped").at(5, 1, WAITING)
    verdict = script.watch()
    assert verdict.outcome == "skipped"
    assert verdict.causes[0].summary == "rank 0: no (rank 1 stopped unfinished at test_it.py:7)"
    assert script.when(1, m.Kill) < 6


@pytest.mark.parametrize("check, gpus", [(False, 0), (True, 0), (True, 2)])
def test_a_skip_does_not_cut_a_long_backward_pass_short(check, gpus):
    script = Script().ends(1, 0, "skipped").at(1, 1, "handle").ends(20, 1, "failed")
    assert script.watch(check=check, gpus=gpus).outcome == "failed"


@pytest.mark.parametrize("doing, check", [("handle", True), ("handle", False), ("store", True)])
def test_a_peer_that_spins_for_a_rank_that_skipped_is_stopped(doing, check):
    script = Script().ends(1, 0, "skipped").at(1, 1, doing)
    if doing == "handle":
        script.at(1, 1, logged("all_reduce", members=(0, 1)))
    assert script.watch(check=check, gpus=2).outcome == "skipped"
    assert script.when(1, m.Kill) < 4


def broadcast_from(root, **fields):
    return logged("broadcast", root=root, **fields)


def two_of_three_disagree():
    return Script(3).at(1, 0, broadcast_from(1), WAITING).at(1, 1, broadcast_from(0), WAITING)


def test_a_late_rank_shows_who_is_the_odd_one_out_in_a_mismatch():
    script = two_of_three_disagree().at(4, 2, broadcast_from(0), WAITING)
    cause = script.watch(check=True).causes[0]
    assert cause.summary.endswith("1 on rank 0 against 0 on ranks 1-2")
    assert 4 <= script.when(0, m.Kill) < 5


@pytest.mark.parametrize("doing, stopped", [(WORKING, 6), (WAITING, 1.6)])
def test_a_mismatch_ends_the_test_without_a_rank_that_stays_away(doing, stopped):
    script = two_of_three_disagree().at(1, 2, doing)
    assert "mismatch" in script.watch(check=True).causes[0].summary
    assert stopped <= script.when(0, m.Kill) < stopped + 1


def test_a_mismatch_does_not_wait_for_a_rank_that_has_finished():
    script = two_of_three_disagree().ends(1, 2).at(1, 2, FROZEN)
    script.hangs_closing.add(2)
    assert "mismatch" in script.watch(check=True).causes[0].summary
    assert script.when(0, m.Kill) < 3


def test_a_mismatch_of_messages_does_not_wait_for_the_rest_of_their_group():
    script = Script(3).at(1, 0, logged("send", peer=1, dtype="int32", shapes=((1,),)))
    script.at(1, 1, logged("recv", peer=0, dtype="float32", shapes=((1,),)))
    assert "mismatch" in script.watch(check=True).causes[0].summary
    assert script.when(0, m.Kill) < 3


def test_the_error_that_a_late_rank_leaves_behind_excuses_no_mismatch():
    script = two_of_three_disagree().at(3, 2, m.Exited(3))
    for rank in (0, 1):
        script.at(3, rank, m.Logged("!1"), WORKING).ends(3, rank)
    verdict = script.watch(check=True, expect_crash=frozenset({2}))
    assert "mismatch" in verdict.causes[0].summary


def test_an_excused_mismatch_takes_no_time_from_the_next():
    script = Script(3)
    for rank, (when, root) in enumerate([(20, 1), (20, 0), (23, 0)]):
        script.at(1, rank, broadcast_from(rank, group="probe")).at(1.5, rank, m.Logged("!1"))
        script.at(when, rank, broadcast_from(root), WAITING)
    assert script.watch(check=True).causes[0].summary.endswith("against 0 on ranks 1-2")


def test_the_summary_names_a_test_whose_survivor_caught_an_error():
    script = Script(3).at(1, 0, broadcast_from(0), m.Logged("!1")).ends(1, 0).ends(1, 1)
    script.at(1, 2, m.Exited(3))
    assert script.watch(check=True, expect_crash=frozenset({2})).outcome == "passed"
    assert "only some ranks met an error" in script.result.summary_lines[0]


def test_a_rank_that_died_as_expected_owes_no_wait():
    script = Script(3)
    for rank in range(3):
        script.at(1, rank, broadcast_from(0, blocking=False, watched=True))
    for rank in (0, 1):
        script.at(1, rank, m.Logged("w1")).ends(1, rank)
    script.at(1, 2, m.Exited(3))
    assert script.watch(check=True, expect_crash=frozenset({2})).outcome == "passed"
    assert script.result.summary_lines == []


def test_a_peer_that_waits_for_one_that_works_is_not_stopped():
    script = Script(3).ends(1, 0, "skipped").at(1, 1, WAITING).ends(50, 2).ends(50, 1, "failed")
    assert script.watch().outcome == "failed"


@pytest.mark.parametrize("green, ending", [("skipped", "skipped (no)"), ("xfailed", "failed")])
def test_no_skip_or_xfail_hides_that_a_peer_timed_out(green, ending):
    cause = Script().ends(1, 0, green).watch(timeout=5).causes[0]
    assert cause.summary.startswith("timed out after 5 s: rank 1 still running")
    assert cause.text.endswith(f"rank 0 had {ending}.")


def test_time_spent_stopped_does_not_count_against_the_timeout():
    script = Script().ends(602, 0).ends(602, 1)
    script.at(1, 0, lambda: setattr(script, "now", 600))
    assert script.watch(timeout=5).outcome == "passed"


@pytest.mark.parametrize("timeout", [5, 300])
def test_a_group_that_will_not_close_costs_ten_seconds_and_keeps_the_verdict(timeout):
    script = Script().ends(1, 0).ends(1, 1)
    script.hangs_closing = {1}
    assert script.watch(timeout).outcome == "passed"
    assert 11 <= script.when(1, m.Kill) < 11.2
    lines = script.result.summary_lines
    assert any(line.startswith("destroy_process_group() hung") for line in lines)
