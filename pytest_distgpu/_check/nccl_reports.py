"""The reports of NCCL's rules: what NCCL would do, where, the fix, and the ways out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from .._core.stacks import name_ranks
from .call_text import Finding, describe, group_name, table, ways_out, where
from .log_format import NEW_GROUP, Call, CallFault, Entry
from .replay import Replay, Step, is_small_send

_SHOWN = 6  # calls of each rank
_BATCH = (
    "Give each rank's sends and receives to one batch_isend_irecv(), which starts them together."
)
_VERBS = {"send": "send", "recv": "receive"}
_EFFECTS = {"raises": "raises", "wrong data": "gives wrong data, and no error"}


def broken_rule(entries: Sequence[Entry], fault: CallFault) -> Finding:
    """Calls that go wrong on NCCL whatever the other ranks do. `fault` is that of the first."""
    summary = f"on NCCL this {_EFFECTS[fault.effect]}: {entries[0].call.name} with {fault.what}"
    return _finding(summary, fault.fix, entries)


def misordered(replay: Replay) -> Finding | None:
    """Calls that get through on NCCL, but not with the result that they have on gloo."""
    if pairs := replay.swapped():
        send, receive = pairs[0]
        summary = (
            f"on NCCL this swaps data in silence: tags are ignored, so rank {receive.rank}'s "
            f"{receive.call.name} with tag {receive.call.tag} gets rank {send.rank}'s "
            f"{send.call.name} with tag {send.call.tag}"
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
    if call.on_gpu:
        fix += "\nIf you gave the group gloo too, barrier() goes there: all_reduce() a GPU tensor."
    return summary, fix


def hang(
    replay: Replay, stuck: Mapping[int, Step], *, only_by_rule: bool = False
) -> Finding | None:
    """Explains why the `stuck` ranks cannot get past their steps.

    With `only_by_rule`, it gives None for a deadlock that is one on gloo too.
    """
    fronts = [replay.ahead_of(step) for _, step in sorted(stuck.items())]
    entries = [e for r in _involved(replay, stuck) for s in replay.unfinished(r) for e in s.entries]
    for rule in (_split, _batch_meets_plain, _same_direction, _opposite_orders, _first_message):
        for front in fronts:
            if found := rule(replay, front):
                return _finding(*found, entries, replay.strict)
    if only_by_rule:
        return None
    clauses = (
        f"rank {step.rank} waits in {step.call.name} for {name_ranks(replay.needs(step))}"
        for step in fronts[:4]
    )
    start = "on NCCL this hangs" if replay.strict else "deadlock on NCCL"
    fix = "NCCL runs the calls of a group in order. Make them in the same order on every rank."
    return _finding(f"{start}: {'; '.join(clauses)}", fix, entries, replay.strict)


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


def _split(replay: Replay, front: Step) -> _Explained:
    if front.call.op != NEW_GROUP:
        return None
    summary = (
        f"on NCCL this hangs: rank {front.rank} waits in new_group for "
        f"{name_ranks(replay.needs(front))}, since with device_id it splits the default group"
    )
    fix = "Call new_group() on every rank, members or not, and without use_local_synchronization."
    return summary, fix


def _batch_meets_plain(replay: Replay, front: Step) -> _Explained:
    for entry in replay.open_messages(front):
        answers = _answers(replay, entry)
        if answers and all(step.communicator != front.communicator for step in answers):
            other = next(e.call for e in answers[0].entries if e.call.op != entry.call.op)
            summary = (
                f"on NCCL this hangs: rank {entry.rank}'s {_batched_or_plain(entry.call)} never "
                f"meets rank {entry.call.peer}'s {_batched_or_plain(other)}, which uses another "
                "communicator"
            )
            return summary, "Use batch_isend_irecv() at both ends of a message, or at neither."
    return None


def _batched_or_plain(call: Call) -> str:
    return f"batched {call.name}" if call.batched else f"plain {call.name}"


def _same_direction(replay: Replay, front: Step) -> _Explained:
    connecting = replay.meeting_of(front) is not None
    for entry in replay.open_messages(front):
        op, peer = entry.call.op, entry.call.peer or 0
        for step in replay.unfinished(peer):
            calls = [other.call for other in replay.open_messages(step)]
            alike = {call.op for call in calls if call.peer == front.rank} == {op}
            if not alike or step.communicator != front.communicator:
                continue
            both = f"{name_ranks((front.rank, peer))} both {_VERBS[op]} first"
            if connecting and replay.meeting_of(step):
                # NVIDIA/nccl#2057: each takes the other's half of the handshake for the answer.
                summary = f"on NCCL this raises or hangs: {both}, so they cannot connect"
            elif front.running and step.running:
                effect = "may hang" if is_small_send(entry.call) else "hangs"
                summary = f"on NCCL this {effect}: {both}, and their calls run one at a time"
            else:
                continue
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


def _first_message(replay: Replay, front: Step) -> _Explained:
    meeting = replay.meeting_of(front)
    if front.is_collective or meeting is None:
        return None
    absent = replay.needs(front)
    if meeting.kind == "first use" and not front.communicator.for_pair:
        return _partial_batch(front.call, front.communicator.ranks - absent)
    # Where the call would block on gloo as well, connecting is not what holds it up.
    if front.call.blocking:
        return None
    call = next(entry.call for entry in front.entries if entry.call.peer in absent)
    summary = (
        f"on NCCL this hangs: rank {front.rank}'s {call.name} is the first message "
        f"{'to' if call.op == 'send' else 'from'} rank {call.peer}, "
        "and so blocks until that rank makes its own call"
    )
    fix = (
        "Make both ends of the first message in each direction at the same point, or connect the\n"
        "ranks beforehand by a small message each way."
    )
    return summary, fix


def _finding(summary: str, fix: str, entries: Iterable[Entry], strict: bool = True) -> Finding:
    by_rank: dict[int, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.rank, entry.position)):
        by_rank.setdefault(entry.rank, []).append(entry)
    several = len({entry.call.group for own in by_rank.values() for entry in own}) > 1
    lines = []
    for rank, own in by_rank.items():
        calls = [entry.call for entry in own[:_SHOWN]]
        rows = [[describe(call), where(call)] for call in calls]
        for row, call in zip(rows, calls, strict=True):
            if several:
                row.insert(1, "" if call.op == NEW_GROUP else f"on {group_name(call)}")
        lines += [f"Calls of rank {rank}:", table(rows)]
    lines += ["", fix]
    if strict:
        lines += ["", ways_out(next(iter(by_rank.values()))[0].call)]
    return Finding(summary, "\n".join(lines), tuple(by_rank))
