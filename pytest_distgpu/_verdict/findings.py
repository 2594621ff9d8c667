"""What the collective check has to say of a run."""

from __future__ import annotations

from collections.abc import Mapping

from .._check import call_reports, call_text, deadlock, nccl_reports, race_reports
from .._check.call_text import Finding
from .._check.ledger import Ledger
from .._check.log_format import POINT_TO_POINT, Call
from .._core.messages import Frame
from .._core.stacks import format_stack, grouped, name_ranks
from .records import Run


def find_mismatch(run: Run, failed: bool) -> Finding | None:
    """A fault that leads the report, since it may be behind any other failure.

    `failed` says whether any rank has failed.
    """
    if (ledger := run.ledger) is None:
        return None
    return _misuse(ledger) or _disagreement(run, ledger, failed) or _on_nccl(run, ledger, failed)


def summary_lines(run: Run) -> list[str]:
    """What the summary says of a test, in the form that `_plugin/summary.py` takes."""
    if (ledger := run.ledger) is None:
        return ["no call was checked in {}, since the check was off"]
    passed = all(r.passed_so_far and (r.finished or run.died_as_expected(r)) for r in run.ranks)
    reasons = ledger.unchecked if passed else filter(None, ledger.left_out)
    lines = [f"not every call was checked in {{}} ({{names}}): {why}" for why in reasons]
    if passed and not ledger.out_of_step and not ledger.races:
        lines += [
            f"{{}} ({{names}}) never waited for the async {call.op} at {call_text.where(call)}"
            for rank, call, _ in ledger.never_waited_for()
            if run.ranks[rank].finished
        ]
    return list(dict.fromkeys(lines))


def _misuse(ledger: Ledger) -> Finding | None:
    """A call or an access that is wrong whatever the other ranks do."""
    entries = ledger.unsound()
    if entries and (fault := entries[0].call.fault):
        if fault.effect == "garbled":
            return call_reports.garbled(entries, fault)
        return nccl_reports.broken_rule(entries, fault)
    return race_reports.race(*min(ledger.races.items())) if ledger.races else None


def _on_nccl(run: Run, ledger: Ledger, failed: bool) -> Finding | None:
    """What the replay under NCCL's ordering has found."""
    replay = ledger.replay
    if ledger.incomplete or run.policy.exit_is_no_fault or run.expect_crash:
        return None
    in_step = failed or not ledger.out_of_step  # a failure gives its peers errors of their own
    if replay.strict and in_step and (finding := nccl_reports.misordered(replay)):
        return finding
    ranks = range(len(run.ranks))
    if failed or ledger.out_of_step or any(map(ledger.has_ended, ranks)):
        return None
    ended = all(record.finished for record in run.ranks)
    at_end = ended and not any(map(ledger.unmatched, ranks))
    stuck = {
        rank: step
        for rank in ledger.stuck_on_gpu or ranks
        if (step := replay.held_up(rank, at_end=at_end))
    }
    if stuck and (ledger.stuck_on_gpu or (replay.strict and ended)):
        return nccl_reports.hang(replay, stuck)
    stuck = replay.in_cycles(stuck)
    if run.timed_out and stuck and all(step.call.on_gpu for step in stuck.values()):
        return nccl_reports.hang(replay, stuck)
    return nccl_reports.hang(replay, stuck, only_by_rule=True) if run.deadlock else None


def _disagreement(run: Run, ledger: Ledger, failed: bool) -> Finding | None:
    healthy = not failed and not run.timed_out and not run.deadlock

    def may_have_expired(call: Call) -> bool:
        # A wait inside C++ can time out, and the test catch that, without our seeing it.
        return healthy and not call.blocking and deadlock.times_out(call, None, run.elapsed)

    found = ledger.mismatch(errors_were_caught=not failed)
    if found and not any(may_have_expired(entry.call) for entry in found.entries.values()):
        hung = all(
            run.ranks[rank].stopped and run.ranks[rank].waiting and ledger.recent[rank][-1] == entry
            for rank, entry in found.entries.items()
        )
        complete = len(found.entries) == len(next(iter(found.entries.values())).call.members)
        return call_reports.mismatch(found, ledger, hung and complete)
    if ledger.out_of_step or ledger.incomplete or run.policy.exit_is_no_fault:
        return None
    if all(record.finished for record in run.ranks) and (found := ledger.any_source_mismatch()):
        return call_reports.mismatch(found, ledger)
    if healthy and all(record.passed_so_far and run.completed(record) for record in run.ranks):
        for record in run.ranks:
            for item in ledger.unmatched(record.rank):
                call = item.entry.call
                # A wait inside C++ (DDP, a functional collective) hides its error from us.
                direct = call.on_gpu or (call.via in ("", call.op) and not call.blocking)
                if direct and call.op not in POINT_TO_POINT and not may_have_expired(call):
                    return call_reports.never_matched(item)
    return None


def find_deadlock(run: Run, stranded: Mapping[int, tuple[Frame, ...]]) -> Finding | None:
    """A deadlock, also one that ended when the rank that was waited for finished and left."""
    if run.ledger is None:
        return None
    waits = dict(run.deadlock)
    stacks = {rank: run.ranks[rank].stack for rank in waits}
    finished = [r.rank for r in run.ranks if r.phase == "exit" and r.passed_so_far]
    for rank, frames in stranded.items():
        if rank not in waits and (pending := run.ledger.unmatched(rank)):
            waits[rank] = deadlock.awaited(run.ledger, pending)
            stacks[rank] = frames
    if not run.deadlock and not any(item.missing & set(finished) for item in waits.values()):
        return None
    finding = call_reports.deadlock(waits, finished, run.ledger)
    shown = grouped(sorted(filter(stacks.get, stacks)), lambda rank: format_stack(stacks[rank]))
    text = "\n".join(f"Stack of {name_ranks(s)}:\n{format_stack(stacks[s[0]])}" for s in shown)
    return Finding(finding.summary, f"{finding.text}\n\n{text}".rstrip(), finding.ranks)
