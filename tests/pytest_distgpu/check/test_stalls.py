"""When a verdict is certain, from scripted logs and snapshots at given times."""

import dataclasses

import pytest

from pytest_distgpu._check.ledger import Ledger
from pytest_distgpu._check.log_format import LOG_STRICT, Call, encode
from pytest_distgpu._core.messages import Exited, Finished, Frame, Snapshot
from pytest_distgpu._launch.stalls import Stalls
from pytest_distgpu._verdict.findings import find_deadlock, find_mismatch
from pytest_distgpu._verdict.records import RankRecord, Run

BLOCKED = Snapshot((Frame("it.py", 1, "test"),), 0.0, False, True, (), "call", alone=True)
NEVER = None


def seen(**changes):
    return lambda now: dataclasses.replace(BLOCKED, **changes)


def spinning(now, **changes):
    """As in `.item()` behind a stuck NCCL call."""
    return seen(cpu=now, waiting=False, within="other", **changes)(now)


def call(op="all_reduce", group="g", **fields):
    return Call(group, (0, 1), op, **{"file": "it.py", "line": 1, **fields})


def on_gpu(op="all_reduce", group="g", **fields):
    return call(op, f"{group}/gpu", nccl=True, **fields)


class Script:
    def __init__(self, *logs):
        self.run = Run([RankRecord(0), RankRecord(1)], Ledger())
        self.stalls = Stalls(self.run, timeout=300)
        for rank, log in enumerate(logs):
            for line in log:
                text = line if isinstance(line, str) else f"=0 {encode(line)}\n0"
                self.run.ledger.feed(rank, text)

    def certain_at(self, *answers, troubled=False):
        """Probes each 0.2 s for 5 s. Each answer gives a rank's snapshot, or None, by the time."""
        for tick in range(25):
            asked = tick / 5
            for rank, answer in enumerate(answers):
                if snapshot := answer and answer(asked):
                    self.stalls.add(rank, asked, snapshot)
            if self.stalls.verdict_is_certain(asked + 0.2, asked, troubled):
                return round(asked + 0.2, 1)
        return NEVER


def receives(**fields):
    return Script(*([call("recv", peer=1 - rank, **fields)] for rank in (0, 1)))


def test_a_deadlock_needs_idle_ranks_and_two_sightings():
    script = receives()
    assert script.certain_at(seen(), seen()) == 1.0
    assert script.run.deadlock.keys() == {0, 1}


@pytest.mark.parametrize(
    "other",
    [
        seen(waiting=False),
        seen(runnable=True),
        seen(timeouts=(("g", 10.0),)),
        lambda now: seen(cpu=now / 5)(now),
        lambda now: seen(stack=(Frame("it.py", int(now * 5) % 2, "test"),))(now),
        lambda now: BLOCKED if now < 0.7 else None,
    ],
    ids=["not waiting", "runnable", "short timeout", "using CPU", "moving", "silent"],
)
def test_a_rank_that_may_yet_go_on_is_no_part_of_a_deadlock(other):
    assert receives().certain_at(seen(), other) is NEVER


def test_trouble_explains_any_wait():
    assert receives().certain_at(seen(), seen(), troubled=True) is NEVER


def test_an_incomplete_log_rules_out_a_deadlock():
    script = receives()
    script.run.ledger.feed(0, "?why")
    assert script.certain_at(seen(), seen()) is NEVER


def test_a_wait_for_a_rank_that_has_exited():
    script = Script([call()])
    script.run.ranks[1].exited = Exited(0)
    assert script.certain_at(seen()) == 1.0


@pytest.mark.parametrize(("line", "when"), [(2, 1.0), (1, NEVER)])
def test_a_call_that_all_have_made_is_only_slow(line, when):
    """As on a slow network, which one machine cannot provide: no CPU is used meanwhile."""
    logs = ([call("recv", peer=1 - rank, blocking=False, line=2), call()] for rank in (0, 1))
    there = seen(stack=(Frame("it.py", line, "test"),))
    assert Script(*logs).certain_at(there, there) == when


def mismatch(**fields):
    return Script([call(**fields)], [call("barrier", **fields)])


def test_a_mismatch_is_final_whatever_the_ranks_do():
    assert mismatch().certain_at(seen(waiting=False), spinning) == pytest.approx(0.9, abs=0.11)


def test_a_mismatch_waits_for_an_error_that_the_test_may_catch():
    assert mismatch(timeout=10.0).certain_at(seen(), seen()) is NEVER
    assert mismatch().certain_at(seen(), seen(waiting=False, timed=True)) is NEVER


def test_a_mismatch_gives_a_finished_rank_time_to_leave():
    script = mismatch()
    script.run.ranks[1].finished = Finished()
    assert script.certain_at(seen()) == 2.2


def test_a_mismatch_is_dropped_once_its_error_is_caught():
    script = mismatch()
    script.run.ledger.feed(0, "!")
    assert script.certain_at(spinning, spinning) is NEVER


@pytest.mark.parametrize(
    ("within", "stands"), [("operator", True), ("store", True), ("other", False)]
)
def test_a_rank_that_spins_in_torch_stands_there(within, stands):
    script = Script()
    script.certain_at(lambda now: seen(cpu=now, waiting=False, within=within)(now))
    assert script.stalls.stands_in_torch(0, 0.4) == stands
    assert script.stalls.blocked(0.4) == {}


def test_a_gpu_call_that_a_finished_rank_never_made_needs_no_idleness():
    script = Script([on_gpu()])
    script.run.ranks[1].finished = Finished()
    assert script.certain_at(spinning) == 0.4
    assert find_deadlock(script.run, {}).summary == (
        "deadlock: rank 0 waits in all_reduce for rank 1, which has finished"
    )


def test_a_receive_on_the_gpu_that_nobody_waits_for_may_go_unanswered():
    script = Script([on_gpu("recv", peer=1, blocking=False)])
    script.run.ranks[1].finished = Finished()
    assert script.certain_at(spinning) is NEVER


def crossed_groups():
    return Script([on_gpu(group="a"), on_gpu(group="b")], [on_gpu(group="b"), on_gpu(group="a")])


def test_a_deadlock_on_nccl_is_found_from_the_log():
    script = crossed_groups()
    assert script.certain_at(spinning, spinning) == 1.2
    assert find_mismatch(script.run, failed=False).summary.startswith("deadlock on NCCL: rank 0")


def test_a_thread_might_break_a_deadlock_on_nccl():
    assert crossed_groups().certain_at(spinning, lambda now: spinning(now, alone=False)) is NEVER


def test_a_rank_may_yet_send_past_a_call_that_holds_a_side_stream():
    def log(rank, stream):
        there = [on_gpu(op, peer=1 - rank, stream=0) for op in ("send", "recv")]
        return [*there[:: 1 - 2 * rank], on_gpu("recv", peer=1 - rank, stream=stream)]

    assert Script(log(0, 0), log(1, 0)).certain_at(spinning, spinning) == 1.2
    assert Script(log(0, 3), log(1, 3)).certain_at(spinning, spinning) is NEVER


@pytest.mark.parametrize(
    ("size", "strict", "when"), [(1, [], NEVER), (1 << 24, [], 1.2), (1, [LOG_STRICT], 1.2)]
)
def test_a_small_send_may_get_through_on_nccl(size, strict, when):
    def log(rank):
        calls = [on_gpu(op, peer=1 - rank, shapes=((size,),), stream=0) for op in ("send", "recv")]
        return [*strict, *calls[:: 1 - 2 * rank], *calls]  # the first two connect the pair

    assert Script(log(0), log(1)).certain_at(spinning, spinning) == when


def test_a_barrier_on_gloo_against_an_all_reduce_on_the_gpu_is_named():
    script = Script([on_gpu()], [call("barrier", on_both=True)])
    assert script.certain_at(spinning, seen()) is not NEVER
    assert find_mismatch(script.run, failed=False).summary == (
        "collective mismatch in the op: all_reduce on rank 0 against barrier on rank 1"
    )
