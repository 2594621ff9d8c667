"""NCCL's watchdog ends a rank that waits too long. The rank that it waited for is at fault."""

from __future__ import annotations

from collections.abc import Sequence

from .._check.call_text import Finding
from .._core.stacks import at, format_stack, name_ranks, short_path
from .records import RankRecord, Run

# From ProcessGroupNCCL::WorkNCCL::checkTimeout. It is in the abort's output and in the exception.
_MESSAGE = "Watchdog caught collective operation timeout"


def timed_out(text: str) -> bool:
    """Whether a rank's error or last output says that the watchdog gave up on a call."""
    return _MESSAGE in text


def blame(run: Run, waiters: Sequence[int]) -> Finding | None:
    """Names the ranks that `waiters`, which the watchdog ended, waited for in vain."""
    if not waiters:
        return None
    absent, call = {record.rank for record in run.ranks} - set(waiters), "a call"
    if run.ledger and (pending := [u for r in waiters for u in run.ledger.unmatched(r)[:1]]):
        absent &= set().union(*(item.missing for item in pending))
        first = pending[0].entry.call
        call = f"{first.op} at {short_path(first.file)}:{first.line}" if first.file else first.op
    if not absent:
        return None
    summary = (
        f"{name_ranks(absent)} stayed away from {call}, "
        f"until NCCL's watchdog ended {name_ranks(waiters)}"
    )
    text = "\n".join(_whereabouts(run.ranks[rank]) for rank in sorted(absent))
    return Finding(summary, text, (*sorted(absent), *waiters))


def _whereabouts(record: RankRecord) -> str:
    if record.phase == "exit":
        return f"rank {record.rank} had finished."
    return (
        f"rank {record.rank} was{at(record.stack) or ' elsewhere'}:\n{format_stack(record.stack)}"
    )
