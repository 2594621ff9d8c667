"""Which waiting ranks nothing can release."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from .._messages import Call, Snapshot
from .ledger import POINT_TO_POINT, Ledger, Unmatched

# Of one core. gloo's idle loops take about 0.2% each.
_IDLE_SHARE = 0.1

Sample = tuple[float, Snapshot]


def is_idle(samples: Sequence[Sample], span: float) -> bool:
    """Whether a rank has stood at one place, with nothing to run, for `span` seconds."""
    if not samples:
        return False
    now, last = samples[-1]
    for when, snapshot in reversed(samples):
        if snapshot.runnable or (snapshot.stack, snapshot.waiting) != (last.stack, last.waiting):
            return False
        if now - when >= span:
            return last.cpu - snapshot.cpu < _IDLE_SHARE * (now - when)
    return False


def times_out(call: Call, snapshot: Snapshot | None, within: float) -> bool:
    """Whether the backend gives up on `call` first, which a test may be waiting for."""
    groups = dict(snapshot.timeouts) if snapshot else {}
    seconds = min(call.timeout or math.inf, groups.get(call.group.partition("/")[0], math.inf))
    return seconds < within


def find(
    ledger: Ledger, blocked: Mapping[int, Snapshot], finished: Collection[int], timeout: float
) -> dict[int, Unmatched]:
    """Of the `blocked` ranks, those that wait only for each other or for finished ones."""
    if ledger.incomplete:
        return {}
    waits: dict[int, Unmatched] = {}
    helpers: dict[int, set[int]] = {}
    for rank, snapshot in blocked.items():
        pending = ledger.unmatched(rank)
        if not pending or any(times_out(u.entry.call, snapshot, timeout) for u in pending):
            continue
        # We cannot see which call it waits for, so a party to any of them might release it.
        helpers[rank] = set().union(*(item.missing for item in pending))
        last = ledger.recent[rank][-1]
        waits[rank] = pending[-1] if last.call.blocking else pending[0]
        if pending[-1].entry != last or ledger.any_source_pending:
            direct = last.call.op in POINT_TO_POINT and last.call.peer is not None
            parties = {last.call.peer or 0} if direct and not ledger.any_source_pending else None
            helpers[rank] |= parties or set(last.call.members)
    while free := [r for r in waits if helpers[r] - waits.keys() - set(finished)]:
        for rank in free:
            del waits[rank]
    return waits
