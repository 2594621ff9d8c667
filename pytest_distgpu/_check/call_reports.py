"""The text of mismatches, deadlocks and each rank's last calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._core.stacks import grouped, name_ranks, short_path
from .ledger import (
    POINT_TO_POINT,
    Entry,
    Ledger,
    Mismatch,
    Unmatched,
    difference,
    is_on_gpu,
    squeezed,
)
from .log_format import Call

_UNEVEN_BATCHES = (
    "The usual cause is uneven batch counts. Each training step of a data-parallel model waits\n"
    "for the same step on every other rank, so a rank with more batches waits for ever. Give all\n"
    "ranks the same number of batches (DistributedSampler does) or, with torch's\n"
    "DistributedDataParallel, put the loop under `with model.join():`."
)
_LONE_FORWARD = (
    "Only some ranks call the model at this line, but the forward pass of a data-parallel model\n"
    "communicates too. Call it on every rank or, with DistributedDataParallel, call\n"
    "`model.module(...)`."
)
_HANDLING = (
    "A rank made its call while handling an exception, which may have made it skip earlier calls."
)
_SAME_CALLS = "All ranks of a group must make the same calls on it, in the same order."
_ENDINGS = {1: "st", 2: "nd", 3: "rd"}
_PASSES = ("forward", "backward")


@dataclass(frozen=True)
class Finding:
    summary: str
    text: str
    ranks: tuple[int, ...]  # those at fault first


def describe(call: Call) -> str:
    shapes = [str(list(shape)) for shape in call.shapes]
    if len(shapes) > 1 and len(set(shapes)) == 1:
        shapes = [f"{shapes[0]} x {len(shapes)}"]
    parts = [f"{call.dtype}{', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}", call.reduce_op]
    if call.sends:
        parts.append(f"sends={list(call.sends)}")
    if call.root is not None:
        parts.append(f"root={call.root}")
    if call.op in POINT_TO_POINT:
        peer = "any" if call.peer is None else call.peer
        parts += [
            f"{'dst' if call.op == 'send' else 'src'}={peer}",
            f"tag={call.tag}" * bool(call.tag),
        ]
    return f"{call.op}({', '.join(filter(None, parts))})"


def _where(call: Call) -> str:
    place = f"{short_path(call.file)}:{call.line}" if call.file else "a background thread"
    if call.file and call.via and call.via not in (call.op, f"i{call.op}"):
        place += f" in {call.via}()"
    return f"{place}, while handling {call.handling}" if call.handling else place


def _group(call: Call) -> str:
    """Groups with the same members are told apart by the order in which they were made."""
    number = int(call.group.partition("#")[2].partition("/")[0] or 1)
    ending = "th" if number % 100 in (11, 12, 13) else _ENDINGS.get(number % 10, "th")
    which = f"{number}{ending} " * (number > 1)
    return f"the {which}group of {name_ranks(call.members)}{' (on the GPU)' * is_on_gpu(call)}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def _value(call: Call, field: str) -> str:
    return {
        "op": call.op,
        "dtype": call.dtype,
        "shape": ", ".join(dict.fromkeys(str(list(shape)) for shape in call.shapes)),
        "reduce op": call.reduce_op,
        "root": str(call.root),
        "split sizes": f"sends {list(call.sends)}, expects {list(call.receives)}",
    }[field]


def _advice(entries: Sequence[Entry], ledger: Ledger, absent: bool) -> list[str]:
    """For ranks that are at different places in the program; `absent` ones have finished."""
    if any(entry.call.handling for entry in entries):
        return ["", _HANDLING]
    in_step = [entry.call for entry in entries if entry.call.via in _PASSES]
    if not in_step or (len({entry.call.via for entry in entries}) == 1 and not absent):
        return []
    for call in in_step:
        site = call.file, call.line, call.via
        counts = {rank: ledger.calls_from[(rank, *site)] for rank in call.members}
        # DDP sends its bucket order in the second step's forward pass, and nothing in the first.
        second_step = (call.op, call.dtype) == ("broadcast", "int32")
        if call.via == "forward" and not min(counts.values()) and not second_step:
            return ["", _LONE_FORWARD]
        if len(sides := grouped(sorted(counts), counts.__getitem__)) > 1:
            made = ", ".join(f"{counts[side[0]]} on {name_ranks(side)}" for side in sides)
            return ["", f"Collectives from {_where(call)}: {made}.", _UNEVEN_BATCHES]
    return []


def mismatch(found: Mismatch, ledger: Ledger, hung: bool = False) -> Finding:
    entries = sorted(found.entries.values())
    field = next(filter(None, itertools.starmap(difference, itertools.combinations(entries, 2))))
    call = entries[0].call
    alike = grouped(entries, lambda e: (describe(e.call), _value(e.call, field), _where(e.call)))
    rows = [["", "call", field, "where"]]
    for same in alike:
        one = same[0].call
        rows.append(
            [name_ranks(e.rank for e in same), describe(one), _value(one, field), _where(one)]
        )
    if call.op in POINT_TO_POINT:
        subject = "send and recv"
        which = f"Message {found.number}" if found.number else "A message"
        place = f"{which} between {name_ranks(found.entries)}"
    else:
        subject = "the op" if field == "op" else call.op
        place = f"Call {found.number} of {_group(call)}"
        if absent := set(call.members) - found.entries.keys():
            rows.append([name_ranks(absent), "(had not got there)", "", ""])
    sides = grouped(
        entries, lambda e: squeezed(e.call) if field == "shape" else _value(e.call, field)
    )
    values = " against ".join(
        f"{_value(side[0].call, field)} on {name_ranks(e.rank for e in side)}" for side in sides[:3]
    )
    rows = [[*row[:2], row[3]] for row in rows] if field == "op" else rows
    lines = [f"{place} does not match:", _table(rows)]
    lines += ["These calls wait for each other and cannot finish: a deadlock."] * hung
    if found.agreed:
        lines += [
            "Last calls that agreed:",
            _table([[describe(c), _where(c)] for c in found.agreed]),
        ]
    lines += _advice(entries, ledger, absent=False) or ["", _SAME_CALLS] * (field == "op")
    what = "the op" if field == "op" else f"the {field} of {subject}"
    fewest_first = [entry.rank for side in sorted(sides, key=len) for entry in side]
    return Finding(
        f"collective mismatch in {what}: {values}", "\n".join(lines), tuple(fewest_first)
    )


def never_matched(item: Unmatched) -> Finding:
    call = item.entry.call
    summary = (
        f"collective mismatch: rank {item.entry.rank} started {call.op}, "
        f"which {name_ranks(item.missing)} never called"
    )
    text = f"Call {item.number} of {_group(call)}:\n  {describe(call)}  {_where(call)}"
    text += f"\n\n{_SAME_CALLS}"
    return Finding(summary, text, (item.entry.rank,))


def deadlock(waits: Mapping[int, Unmatched], finished: Iterable[int], ledger: Ledger) -> Finding:
    gone = set(finished) & set().union(*(item.missing for item in waits.values()))
    clauses, lines = [], []
    for same in grouped(sorted(waits), lambda r: (waits[r].entry.call, waits[r].missing)):
        item = waits[same[0]]
        call = item.entry.call
        who = f"{name_ranks(same)} wait{'s' * (len(same) == 1)}"
        whom = name_ranks(item.missing)
        if call.op == "recv" and call.peer is None and len(item.missing) > 1:
            whom = f"any of {whom}"
        if item.missing <= gone:
            whom += f", which {'has' if len(item.missing) == 1 else 'have'} finished"
        clauses.append(f"{who} in {call.op} for {whom}")
        number = "" if call.op in POINT_TO_POINT else f", call {item.number} of {_group(call)}"
        lines.append(f"{who} in {describe(call)}{number}\n  from {_where(call)}")
    lines += _advice([item.entry for item in waits.values()], ledger, absent=bool(gone))
    lines += ["", last_calls(ledger, gone)] if gone else []
    summary = f"deadlock: {'; '.join(clauses[:4])}{'; ...' * (len(clauses) > 4)}"
    return Finding(summary, "\n".join(lines), (*sorted(gone), *sorted(waits)))


def last_calls(ledger: Ledger, ranks: Iterable[int]) -> str:
    def rows(entries: Iterable[Entry]) -> tuple[tuple[str, ...], ...]:
        return tuple((f"#{e.position}", describe(e.call), _where(e.call)) for e in entries)

    lines = []
    for same in grouped(sorted(ranks), lambda rank: rows(ledger.history[rank])):
        if table := rows(ledger.history[same[0]]):
            lines += [f"Last calls of {name_ranks(same)}:", _table(table)]
        else:
            lines.append(f"No calls from {name_ranks(same)}.")
    return "\n".join(lines)
