"""What the collective check has to say of a run."""

from __future__ import annotations

from collections.abc import Mapping

from .._check import call_reports, deadlock
from .._check.call_reports import Finding
from .._check.ledger import POINT_TO_POINT
from .._check.log_format import Call
from .._core.messages import Frame
from .._core.stacks import format_stack, grouped, name_ranks
from .records import Run


def find_mismatch(run: Run, failed: bool) -> Finding | None:
    """Calls that do not agree. `failed` says whether any rank has failed."""
    ledger = run.ledger
    if ledger is None:
        return None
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
    if ledger.saw_error or ledger.incomplete or run.policy.exit_is_no_fault:
        return None
    if all(record.finished for record in run.ranks) and (found := ledger.any_source_mismatch()):
        return call_reports.mismatch(found, ledger)
    if healthy and all(record.passed_so_far and run.completed(record) for record in run.ranks):
        for record in run.ranks:
            for item in ledger.unmatched(record.rank):
                call = item.entry.call
                # A wait inside C++ (DDP, a functional collective) hides its error from us.
                direct = call.via in ("", call.op) and not call.blocking
                if direct and call.op not in POINT_TO_POINT and not may_have_expired(call):
                    return call_reports.never_matched(item)
    return None


def find_deadlock(run: Run, stranded: Mapping[int, tuple[Frame, ...]]) -> Finding | None:
    """Also when the rank that was waited for finished, and its leaving broke the wait."""
    if run.ledger is None:
        return None
    waits = dict(run.deadlock)
    stacks = {rank: run.ranks[rank].stack for rank in waits}
    finished = [r.rank for r in run.ranks if r.phase == "exit" and r.passed_so_far]
    for rank, frames in stranded.items():
        if rank not in waits and (pending := run.ledger.unmatched(rank)):
            waits[rank] = deadlock.awaited(pending)
            stacks[rank] = frames
    if not run.deadlock and not any(item.missing & set(finished) for item in waits.values()):
        return None
    finding = call_reports.deadlock(waits, finished, run.ledger)
    shown = grouped(sorted(stacks), lambda rank: format_stack(stacks[rank]))
    text = "\n".join(f"Stack of {name_ranks(s)}:\n{format_stack(stacks[s[0]])}" for s in shown)
    return Finding(finding.summary, f"{finding.text}\n\n{text}", finding.ranks)
