"""The findings of strict, and of deadlocks on NCCL: what NCCL would do, where, and the fix."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Mapping, Sequence

from .._core.stacks import name_ranks, short_path
from .call_text import Finding, describe, group_name, table, where
from .log_format import Call, Entry, Place, Race
from .replay import Replay, Step

_SHOWN = 6  # calls of each rank
_BATCH = (
    "Give each rank's sends and receives to one batch_isend_irecv(), which starts them together."
)
_FIXES = {
    "no source": "NCCL cannot receive from any source. Name the sender with `src=`.",
    "any arguments": "NCCL lacks this collective. Use all_gather_into_tensor() for each tensor.",
    "a sparse tensor": "Send `tensor.to_dense()`, or gather the indices and values.",
    "the reduce op": "For flags, use MIN or MAX. For bit fields, gather them and combine them.",
    "a tensor that is not": "Pass `tensor.contiguous()`, and copy the result back.",
}


def refused(entries: Sequence[Entry]) -> Finding:
    """Calls for which NCCL raises an error."""
    first = entries[0]
    what = first.call.refused
    fix = next(text for start, text in _FIXES.items() if what.startswith(start))
    return _finding(f"on NCCL this raises: {first.call.op} with {what}", fix, entries)


def race(rank: int, found: Race) -> Finding:
    """An access to a tensor of a call that has not been waited for."""
    call = found.call
    op = {"send": "isend", "recv": "irecv"}.get(call.op, call.op)
    summary = (
        f"missing wait(): rank {rank} {found.verb} the {found.role} of {op} before waiting for it, "
        "which races with the call on NCCL"
    )
    place = f"{short_path(found.place[0])}:{found.place[1]}" if found.place[0] else "a thread"
    via = f" in {found.via}()" * (found.via not in ("", found.op))
    lines = [
        f"The call, {describe(call)}, at {where(call)}",
        *_source((call.file, call.line)),
        f"The access, {found.op}, at {place}{via}",
        *_source(found.place),
        "",
        "Keep the handle that the call returns, and call its wait() before the access.",
    ]
    return Finding(summary, "\n".join(lines), (rank,))


def _source(place: Place) -> list[str]:
    return [f"    {text}"] if (text := linecache.getline(*place).strip()) else []


def misordered(replay: Replay) -> Finding | None:
    """Calls that get through on NCCL, but not with the result that they have on gloo."""
    if pairs := replay.swapped():
        send, receive = pairs[0]
        summary = (
            f"on NCCL this swaps data in silence: tags are ignored, so rank {receive.rank}'s recv "
            f"with tag {receive.call.tag} gets rank {send.rank}'s send with tag {send.call.tag}"
        )
        fix = "Receive the messages of each pair of ranks in the order in which they are sent."
        return _finding(summary, fix, [entry for pair in pairs for entry in pair])
    if first := replay.partial_first_batch():
        batched = [entry for entry in first.values() if entry.call.batched]
        explained = _partial_batch(batched[0].call, [entry.rank for entry in batched])
        return _finding(*explained, first.values())
    return None


def _partial_batch(call: Call, ranks: Iterable[int]) -> tuple[str, str]:
    summary = (
        f"on NCCL this is undefined, and may hang: the first call on {group_name(call)} "
        f"is batch_isend_irecv on only {name_ranks(ranks)}"
    )
    fix = "Make a collective on the group first, such as barrier(), so that all its ranks connect."
    return summary, fix


def hang(
    replay: Replay, stuck: Mapping[int, Step], *, only_by_rule: bool = False
) -> Finding | None:
    """Explains why the `stuck` ranks cannot get past their steps.

    With `only_by_rule`, it gives None for a deadlock that is one on gloo too.
    """
    fronts = [replay.ahead_of(step) for _, step in sorted(stuck.items())]
    entries = [e for r in _involved(replay, stuck) for s in replay.unfinished(r) for e in s.entries]
    for rule in (_batch_meets_plain, _same_direction, _opposite_orders, _first_use):
        for front in fronts:
            if found := rule(replay, front):
                return _finding(*found, entries)
    if only_by_rule:
        return None
    clauses = (
        f"rank {step.rank} waits in {step.call.op} for {name_ranks(replay.needs(step))}"
        for step in fronts[:4]
    )
    start = "on NCCL this hangs" if replay.strict else "deadlock on NCCL"
    fix = "NCCL runs the calls of a group in order. Make them in the same order on every rank."
    return _finding(f"{start}: {'; '.join(clauses)}", fix, entries)


def _involved(replay: Replay, stuck: Mapping[int, Step]) -> list[int]:
    return sorted(set(stuck).union(*map(replay.needs, stuck.values())))


def _answers(replay: Replay, entry: Entry) -> list[Step]:
    """The peer's unfinished steps that hold the other end of a message."""
    call = entry.call
    return [
        step
        for step in replay.unfinished(call.peer or 0)
        for other in replay.open_messages(step)
        if (other.call.group, other.call.peer) == (call.group, entry.rank)
        and other.call.op != call.op
    ]


_Explained = tuple[str, str] | None  # the summary and the fix


def _batch_meets_plain(replay: Replay, front: Step) -> _Explained:
    for entry in replay.open_messages(front):
        answers = _answers(replay, entry)
        if answers and all(step.communicator != front.communicator for step in answers):
            kinds = ("plain", "batched")
            other = "recv" if entry.call.op == "send" else "send"
            summary = (
                f"on NCCL this hangs: rank {entry.rank}'s {kinds[entry.call.batched]} "
                f"{entry.call.op} never meets rank {entry.call.peer}'s "
                f"{kinds[not entry.call.batched]} {other}, which uses another communicator"
            )
            return summary, "Use batch_isend_irecv() at both ends of a message, or at neither."
    return None


def _same_direction(replay: Replay, front: Step) -> _Explained:
    for entry in replay.open_messages(front) if front.running else ():
        op, peer = entry.call.op, entry.call.peer or 0
        for step in replay.unfinished(peer):
            alike = any((e.call.op, e.call.peer) == (op, front.rank) for e in step.entries)
            if step.running and step.communicator == front.communicator and alike:
                summary = (
                    f"on NCCL this hangs: {name_ranks((front.rank, peer))} both "
                    f"{'send' if op == 'send' else 'receive'} first, and their calls to each "
                    "other run one at a time"
                )
                return summary, f"{_BATCH}\nOr let one rank send first and the other receive first."
    return None


def _opposite_orders(replay: Replay, front: Step) -> _Explained:
    if not front.is_collective or not replay.strict:
        return None
    own = {step.communicator for step in replay.unfinished(front.rank)}
    for rank in sorted(replay.needs(front)):
        theirs = [step for step in replay.unfinished(rank) if step.is_collective]
        groups = [step.communicator for step in theirs]
        if front.communicator in groups[1:] and groups[0] in own - {front.communicator}:
            summary = (
                f"on NCCL this may hang: {name_ranks((front.rank, rank))} start collectives on "
                "two groups in opposite orders"
            )
            return summary, "Start the collectives of different groups in one order on every rank."
    return None


def _first_use(replay: Replay, front: Step) -> _Explained:
    if front.is_collective or not replay.is_connecting(front):
        return None
    if not front.communicator.for_pair:
        return _partial_batch(front.call, front.communicator.ranks - replay.needs(front))
    # Where the call would block on gloo as well, connecting is not what holds it up.
    if front.call.blocking:
        return None
    summary = (
        f"on NCCL this hangs: rank {front.rank}'s i{front.call.op} is the first call between it "
        f"and rank {front.call.peer}, and so blocks until that rank makes its own"
    )
    return summary, f"Make both ends of a pair's first message at the same point.\n{_BATCH}"


def _finding(summary: str, fix: str, entries: Iterable[Entry]) -> Finding:
    by_rank: dict[int, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.rank, entry.position)):
        by_rank.setdefault(entry.rank, []).append(entry)
    several = len({entry.call.group for own in by_rank.values() for entry in own}) > 1
    lines = []
    for rank, own in by_rank.items():
        calls = [entry.call for entry in own[:_SHOWN]]
        rows = [[describe(c), *[f"on {group_name(c)}"] * several, where(c)] for c in calls]
        lines += [f"Calls of rank {rank}:", table(rows)]
    return Finding(summary, "\n".join([*lines, "", fix]), tuple(by_rank))
