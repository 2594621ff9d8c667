"""The text of mismatches, deadlocks and each rank's last calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from .._core.stacks import grouped, name_ranks, short_path
from . import advice
from .agreement import difference, squeezed
from .call_text import Finding, describe, group_name, table, ways_out, where
from .ledger import Ledger, Mismatch, Unmatched
from .log_format import NEW_GROUP, POINT_TO_POINT, Call, CallFault, Entry

_SAME_CALLS = "All ranks of a group must make the same calls on it, in the same order."
_SAME_GROUPS = (
    "Every rank must make every new_group() call, with the same list and in the same order, also\n"
    "for groups that it is no member of. With use_local_synchronization=True, only members call it."
)
_SAME_LAYOUT = "The backend sends memory as it lies. Pass `tensor.contiguous()` on every rank."
_FIXES = {"op": _SAME_CALLS, "layout": _SAME_LAYOUT, "ranks": _SAME_GROUPS}
_OPEN_CALLS = 8  # that are shown for each rank


def _value(call: Call, field: str) -> str:
    return {
        "op": call.op,
        "dtype": call.dtype,
        "shape": ", ".join(dict.fromkeys(str(list(shape)) for shape in call.shapes)),
        "reduce op": call.reduce_op,
        "layout": " and ".join(dict.fromkeys(filter(None, call.orders))),
        "ranks": str(list(call.listed)),
        "root": str(call.root),
        "split sizes": f"sends {list(call.sends)}, expects {list(call.receives)}",
    }[field]


def _places(entries: Sequence[Entry]) -> dict[int, str]:
    """Where each rank made its call. If that is a shared wrapper, also where their stacks part."""
    places = {entry.rank: where(entry.call) for entry in entries}
    if len({(entry.call.file, entry.call.line) for entry in entries}) == 1:
        for callers in itertools.zip_longest(*(entry.call.callers for entry in entries)):
            if len(set(callers)) > 1:
                for entry, caller in zip(entries, callers, strict=True):
                    if caller:
                        places[entry.rank] += f", called from {short_path(caller[0])}:{caller[1]}"
                break
    return places


def garbled(entries: Sequence[Entry], fault: CallFault) -> Finding:
    """Calls on tensors whose strides gloo ignores. `fault` is that of the first."""
    ranks = tuple(entry.rank for entry in entries if entry.call.fault == fault)
    op = entries[0].call.op
    summary = f"{op} of a tensor that is not contiguous: {name_ranks(ranks)} gave {fault.what}"
    alike = grouped(entries, lambda entry: (describe(entry.call), where(entry.call)))
    rows = [[name_ranks(e.rank for e in s), describe(s[0].call), where(s[0].call)] for s in alike]
    return Finding(summary, f"{table(rows)}\n\n{fault.fix}", ranks)


def mismatch(found: Mismatch, ledger: Ledger, hung: bool = False) -> Finding:
    entries = sorted(found.entries.values())
    field = next(filter(None, itertools.starmap(difference, itertools.combinations(entries, 2))))
    call = entries[0].call
    places = _places(entries)
    alike = grouped(entries, lambda e: (describe(e.call), _value(e.call, field), places[e.rank]))
    rows = [["", "call", field, "where"]]
    for same in alike:
        one = same[0].call
        rows.append(
            [
                name_ranks(e.rank for e in same),
                describe(one),
                _value(one, field),
                places[same[0].rank],
            ]
        )
    if call.op in POINT_TO_POINT:
        subject = "send and recv"
        which = f"Message {found.number}" if found.number else "A message"
        place = f"{which} between {name_ranks(found.entries)}"
    elif call.op == NEW_GROUP:
        subject, place = NEW_GROUP, f"Call {found.number} of {NEW_GROUP}"
    else:
        subject = "the op" if field == "op" else call.op
        place = f"Call {found.number} of {group_name(call)}"
        if absent := set(call.members) - found.entries.keys():
            rows.append([name_ranks(absent), "(had not got there)", "", ""])
    sides = grouped(
        entries, lambda e: squeezed(e.call) if field == "shape" else _value(e.call, field)
    )
    values = " against ".join(
        f"{_value(side[0].call, field)} on {name_ranks(e.rank for e in side)}" for side in sides[:3]
    )
    rows = [[*row[:2], row[3]] for row in rows] if field in ("op", "ranks") else rows
    lines = [f"{place} does not match:", table(rows)]
    lines += ["These calls wait for each other and cannot finish: a deadlock."] * hung
    if found.agreed:
        lines += [
            "Last calls that agreed:",
            table([[describe(c), where(c)] for c in found.agreed]),
        ]
    fix = ["", _FIXES[field]] if field in _FIXES else []
    lines += advice.for_calls(entries, ledger, absent=False) or fix
    if field == "layout" and call.nccl:
        lines += ["", ways_out(call)]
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
    text = f"Call {item.number} of {group_name(call)}:\n  {describe(call)}  {where(call)}"
    text += f"\n\n{_SAME_CALLS}"
    return Finding(summary, text, (item.entry.rank,))


def deadlock(waits: Mapping[int, Unmatched], finished: Iterable[int], ledger: Ledger) -> Finding:
    gone = set(finished) & set().union(*(item.missing for item in waits.values()))
    clauses, lines = [], []
    places = _places([item.entry for item in waits.values()])
    also = {rank: _other_open_calls(ledger, item) for rank, item in waits.items()}

    def alike(rank: int) -> object:
        call = waits[rank].entry.call
        return describe(call), call.group, places[rank], waits[rank].missing, also[rank]

    for same in grouped(sorted(waits), alike):
        item = waits[same[0]]
        call = item.entry.call
        who = f"{name_ranks(same)} wait{'s' * (len(same) == 1)}"
        whom = name_ranks(item.missing)
        if call.op == "recv" and call.peer is None and len(item.missing) > 1:
            whom = f"any of {whom}"
        if item.missing <= gone:
            whom += f", which {'has' if len(item.missing) == 1 else 'have'} finished"
        clauses.append(f"{who} in {call.name}{f' on {call.label}' * bool(call.label)} for {whom}")
        lines.append(f"{who} in {_numbered(item)}\n  from {places[same[0]]}{also[same[0]]}")
    if any(item.entry.call.op == NEW_GROUP for item in waits.values()):
        lines += ["", _SAME_GROUPS]
    lines += advice.for_calls([item.entry for item in waits.values()], ledger, absent=bool(gone))
    lines += ["", last_calls(ledger, gone)] if gone else []
    summary = f"deadlock: {'; '.join(clauses[:4])}{'; ...' * (len(clauses) > 4)}"
    return Finding(summary, "\n".join(lines), (*sorted(gone), *sorted(waits)))


def _numbered(item: Unmatched) -> str:
    call = item.entry.call
    if call.op == NEW_GROUP or (call.op in POINT_TO_POINT and not call.label):
        return describe(call)
    number = "" if call.op in POINT_TO_POINT else f"call {item.number} of "
    return f"{describe(call)}, {number or 'on '}{group_name(call)}"


def _other_open_calls(ledger: Ledger, awaited: Unmatched) -> str:
    others = [u for u in ledger.unmatched(awaited.entry.rank) if u.entry != awaited.entry]
    lines = [f"{_numbered(u)}, from {where(u.entry.call)}" for u in others[:_OPEN_CALLS]]
    lines += [f"{len(others) - _OPEN_CALLS} more"] * (len(others) > _OPEN_CALLS)
    return "".join(f"\n  also open: {line}" for line in lines)


def last_calls(ledger: Ledger, ranks: Iterable[int]) -> str:
    def rows(entries: Iterable[Entry]) -> tuple[tuple[str, ...], ...]:
        return tuple((f"#{e.position}", describe(e.call), where(e.call)) for e in entries)

    lines = []
    for same in grouped(sorted(ranks), lambda rank: rows(ledger.history[rank])):
        if shown := rows(ledger.history[same[0]]):
            lines += [f"Last calls of {name_ranks(same)}:", table(shown)]
        else:
            lines.append(f"No calls from {name_ranks(same)}.")
    return "\n".join(lines)
