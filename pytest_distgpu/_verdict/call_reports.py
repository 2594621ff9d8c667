"""The text of mismatches, deadlocks and each rank's last calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._messages import Call
from .ledger import POINT_TO_POINT, Entry, Ledger, Mismatch, Unmatched, difference, squeezed
from .stacks import grouped, name_ranks, short_path

_UNEVEN_BATCHES = (
    "The ranks seem to have run different numbers of training steps. Each backward() of a\n"
    "data-parallel model waits for the same backward() on every other rank, so a rank with more\n"
    "batches waits for ever. Give all ranks the same number of batches (DistributedSampler does),\n"
    "or put the loop under `with model.join():`."
)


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
    place = f"{short_path(call.file)}:{call.line}" if call.file else "a thread of torch's"
    if call.via and call.via not in (call.op, f"i{call.op}"):
        place += f" in {call.via}"
    return f"{place}, while handling {call.handling}" if call.handling else place


def _group(call: Call) -> str:
    return f"the group of {name_ranks(call.members)}"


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


def _uneven_batches(calls: Iterable[Call | None]) -> list[str]:
    steps = {
        call is not None and call.via in ("backward", "DistributedDataParallel") for call in calls
    }
    return ["", _UNEVEN_BATCHES] if steps == {True, False} else []


def mismatch(found: Mismatch) -> Finding:
    entries = sorted(found.entries.values())
    field = next(filter(None, itertools.starmap(difference, itertools.combinations(entries, 2))))
    call = entries[0].call
    alike = grouped(entries, lambda e: (describe(e.call), _value(e.call, field), _where(e.call)))
    rows = [["", "call", field if field != "op" else "", "where"]]
    for same in alike:
        one = same[0].call
        value = _value(one, field) if field != "op" else ""
        rows.append([name_ranks(e.rank for e in same), describe(one), value, _where(one)])
    if call.op in POINT_TO_POINT:
        subject = "send and recv"
        place = f"message {found.number} between {name_ranks(found.entries)}"
    else:
        subject = "the op" if field == "op" else call.op
        place = f"call {found.number} of {_group(call)}"
        if absent := set(call.members) - found.entries.keys():
            rows.append([name_ranks(absent), "(had not got there)", "", ""])
    sides = grouped(
        entries, lambda e: squeezed(e.call) if field == "shape" else _value(e.call, field)
    )
    values = " against ".join(
        f"{_value(side[0].call, field)} on {name_ranks(e.rank for e in side)}" for side in sides[:3]
    )
    lines = [f"At {place}:", _table(rows)]
    if found.agreed:
        lines += [
            "Last calls that agreed:",
            _table([[describe(c), _where(c)] for c in found.agreed]),
        ]
    lines += _uneven_batches(entry.call for entry in entries)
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
        lines.append(f"{who} in {describe(call)}{number}\n  at {_where(call)}")
    lines += [last_calls(ledger, gone)] if gone else []
    calls = [item.entry.call for item in waits.values()]
    lines += _uneven_batches([*calls, *(None for _ in gone)])
    summary = f"deadlock: {'; '.join(clauses[:4])}{'; ...' * (len(clauses) > 4)}"
    return Finding(summary, "\n".join(lines), (*sorted(gone), *sorted(waits)))


def last_calls(ledger: Ledger, ranks: Iterable[int]) -> str:
    def rows(entries: Iterable[Entry]) -> tuple[tuple[str, ...], ...]:
        return tuple((f"#{e.position}", describe(e.call), _where(e.call)) for e in entries)

    lines = []
    for same in grouped(sorted(ranks), lambda rank: rows(ledger.recent[rank])):
        if table := rows(ledger.recent[same[0]]):
            lines += [f"Last calls of {name_ranks(same)}:", _table(table)]
        else:
            lines.append(f"No calls from {name_ranks(same)}.")
    return "\n".join(lines)
