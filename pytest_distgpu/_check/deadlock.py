"""Which ranks are stuck for good. Whatever is in doubt here is left to the timeout."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence

from .._core.messages import Snapshot
from .ledger import Ledger, Mismatch, Unmatched, is_on_gpu
from .log_format import Call

# Of one core. gloo's idle loops take about 0.2% each.
_IDLE_SHARE = 0.1
_HOOKS = os.path.join("pytest_distgpu", "_check", "kernels.py")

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
    ledger: Ledger,
    blocked: Mapping[int, Snapshot],
    finished: Collection[int],
    world_size: int,
    timeout: float,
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
        last = ledger.recent[rank][-1]
        if last != pending[-1].entry and _is_in(last.call, snapshot):
            continue  # its peers have made this call too, so it is only slow
        waits[rank] = awaited(pending)
        known = (
            _is_in_blocking_call(snapshot)
            and waits[rank].entry == last
            and not (ledger.any_source_pending or ledger.saw_error)
        )
        # A handle does not say which call it stands for, so then any rank might release it.
        parties = [item.missing for item in pending] if known else [range(world_size)]
        helpers[rank] = set().union(*parties)
    while free := [r for r in waits if helpers[r] - waits.keys() - set(finished)]:
        for rank in free:
            del waits[rank]
    return waits


def awaited(pending: Sequence[Unmatched]) -> Unmatched:
    """The call that a rank most likely waits in."""
    return pending[-1] if pending[-1].entry.call.blocking else pending[0]


def is_final(
    found: Mismatch,
    latest: Mapping[int, Snapshot],
    blocked: Collection[int],
    finished: Collection[int],
    timeout: float,
) -> bool:
    """Whether the backend can no longer answer a mismatch with an error that the test expects."""
    calls = {rank: entry.call for rank, entry in found.entries.items() if rank not in finished}
    if any(times_out(call, latest.get(rank), timeout) for rank, call in calls.items()):
        return False

    def has_returned(rank: int) -> bool:
        if rank not in latest:
            return False
        top = latest[rank].stack[-1]
        if is_on_gpu(calls[rank]):  # NCCL says nothing, and hangs wherever the host next syncs
            return not (top.file.endswith(_HOOKS) and top.name == "kernel")
        return calls[rank].blocking and not top.file.endswith(_HOOKS)

    # With some of each, one that goes on may leave, and so fail the call of one that waits.
    return all(rank in blocked for rank in calls) or all(map(has_returned, calls))


def _is_in(call: Call, snapshot: Snapshot) -> bool:
    at_its_line = any((f.file, f.line) == (call.file, call.line) for f in snapshot.stack)
    return call.blocking and at_its_line and _is_in_blocking_call(snapshot)


def _is_in_blocking_call(snapshot: Snapshot) -> bool:
    *_, caller, top = snapshot.stack
    return top.file.endswith(_HOOKS) and caller.file.endswith("distributed_c10d.py")
