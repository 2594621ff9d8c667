"""Which ranks are stuck for good. Whatever is in doubt here is left to the timeout."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from .._core.messages import Snapshot
from .ledger import Ledger, Mismatch, Unmatched
from .log_format import NEW_GROUP, Call
from .replay import Step

_IDLE_SHARE = 0.1  # of one core
_IN_A_CALL = ("call", "operator", "new_group")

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
        waits[rank] = awaited(ledger, pending)
        if (waits[rank].entry.call.op == NEW_GROUP) != (snapshot.within == "new_group"):
            del waits[rank]  # it connects a group that we know nothing of, or has connected
            continue
        known = (
            snapshot.within in _IN_A_CALL
            and waits[rank].entry == last
            and not (ledger.any_source_pending or ledger.out_of_step)
        )
        # A handle does not say which call it stands for, so then any rank might release it.
        parties = [item.missing for item in pending] if known else [range(world_size)]
        helpers[rank] = set().union(*parties)
    while free := [r for r in waits if helpers[r] - waits.keys() - set(finished)]:
        for rank in free:
            del waits[rank]
    return waits


def awaited(ledger: Ledger, pending: Sequence[Unmatched]) -> Unmatched:
    """Of a rank's unmatched calls, the one that it most likely waits in."""
    position = ledger.awaiting.get(pending[0].entry.rank)
    named = (item for item in pending if item.entry.position == position)
    return next(named, pending[-1] if pending[-1].entry.call.blocking else pending[0])


def deserted_on_gpu(
    ledger: Ledger, working: Mapping[int, Snapshot], finished: Collection[int], timeout: float
) -> dict[int, Unmatched]:
    """The ranks with a GPU call that a finished rank never made. NCCL gives those no error."""
    if not finished or ledger.incomplete or ledger.out_of_step:
        return {}
    waits: dict[int, Unmatched] = {}
    for rank, snapshot in working.items():
        for item in ledger.unmatched(rank):
            _, call, position = item.entry
            needed = call.peer is None or call.blocking or ledger.awaiting.get(rank) == position
            deserted = call.on_gpu and needed and not item.missing.isdisjoint(finished)
            if deserted and not snapshot.timed and not times_out(call, snapshot, timeout):
                waits.setdefault(rank, item)
    return waits


def stuck_on_gpu(ledger: Ledger, still: Mapping[int, Snapshot], timeout: float) -> dict[int, Step]:
    """Of the ranks that stand `still`, those whose GPU calls wait for each other in the replay.

    NCCL's calls return at once and its waits spin, so such a rank never looks idle.
    """
    if ledger.incomplete or ledger.out_of_step:
        return {}
    stuck = {
        rank: step
        for rank, snapshot in still.items()
        if (step := ledger.replay.held_up(rank, at_end=False)) and step.call.on_gpu
        if snapshot.alone and not snapshot.timed and not times_out(step.call, snapshot, timeout)
    }
    return ledger.replay.in_cycles(stuck)


def is_final(
    found: Mismatch, latest: Mapping[int, Snapshot], gone: Collection[int], timeout: float
) -> bool:
    """Whether the backend can no longer answer a mismatch with an error that the test expects."""

    def may_expect_an_error(rank: int, call: Call) -> bool:
        if (snapshot := latest.get(rank)) is None:
            return True
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, gloo's operator compares calls once all have come.
        compares = snapshot.within == "operator" and not call.on_gpu
        early = compares and len(found.entries) < len(call.members)
        return early or snapshot.timed or times_out(call, snapshot, timeout)

    calls = ((rank, entry.call) for rank, entry in found.entries.items() if rank not in gone)
    return not any(may_expect_an_error(rank, call) for rank, call in calls)


def _is_in(call: Call, snapshot: Snapshot) -> bool:
    at_its_line = any((f.file, f.line) == (call.file, call.line) for f in snapshot.stack)
    return call.blocking and at_its_line and snapshot.within in _IN_A_CALL
