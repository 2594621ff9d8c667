"""The likely cause, where a training step of one rank meets another call or none."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Sequence

from .._core.stacks import grouped, name_ranks
from .call_text import where
from .ledger import Ledger
from .log_format import Call, Entry, Place

_UNEVEN_BATCHES = (
    "The usual cause is uneven batch counts. Each training step of a data-parallel model waits\n"
    "for the same step on every other rank, so a rank with more batches waits for ever. Give all\n"
    "ranks the same number of batches (DistributedSampler does) or, with torch's\n"
    "DistributedDataParallel, put the loop under `with model.join():`."
)
_EITHER = "Either the ranks have uneven batch counts, or only some make the call between two loops."
_LONE_FORWARD = (
    "Only some ranks call the model at this line, but the forward pass of a data-parallel model\n"
    "communicates too. Call it on every rank or, with DistributedDataParallel, call\n"
    "`model.module(...)`."
)
_HANDLING = (
    "A rank made its call while handling an exception, which may have made it skip earlier calls."
)
_PASSES = ("forward", "backward")


def for_calls(entries: Sequence[Entry], ledger: Ledger, absent: bool) -> list[str]:
    """Lines for ranks that are at different places in the program. `absent` ones have finished."""
    if any(entry.call.handling for entry in entries):
        return ["", _HANDLING]
    steps = [entry for entry in entries if entry.call.via in _PASSES]
    others = [entry for entry in entries if entry.call.via not in _PASSES]
    if not steps or (len({entry.call.via for entry in entries}) == 1 and not absent):
        return []
    for _, call, _ in steps:
        site = call.file, call.line, call.via
        counts = {rank: ledger.calls_from[(rank, *site)] for rank in call.members}
        # DDP sends its bucket order in the second step's forward pass, and nothing in the first.
        second_step = (call.op, call.dtype) == ("broadcast", "int32")
        if call.via == "forward" and not min(counts.values()) and not second_step:
            return ["", _LONE_FORWARD]
        if others and not _has_left_the_loop(call, others[0].call):
            return ["", _extra_call(others, steps)]
        if len(sides := grouped(sorted(counts), counts.__getitem__)) > 1:
            made = ", ".join(f"{counts[side[0]]} on {name_ranks(side)}" for side in sides)
            # In a loop of epochs, one rank may have gone on to the next, with no batch more.
            in_doubt = others and _shares_a_loop(call, others[0].call)
            cause = _EITHER if in_doubt else _UNEVEN_BATCHES
            return ["", f"Collectives from {where(call)}: {made}.", cause]
    return []


def _extra_call(others: Sequence[Entry], steps: Sequence[Entry]) -> str:
    def who(entries: Sequence[Entry], one: str, many: str) -> str:
        return f"{name_ranks(e.rank for e in entries)} {one if len(entries) == 1 else many}"

    call = others[0].call
    return (
        f"At {where(call)}, {who(others, 'makes', 'make')} a call that "
        f"{who(steps, 'does', 'do')} not.\nMake this {call.op} on every rank, or on none."
    )


def _has_left_the_loop(step: Call, other: Call) -> bool:
    """Whether `other` comes after the loop that holds `step`, as far as the source shows."""
    depth = _parting(step, other)
    (file, line), (other_file, other_line) = step.stack[depth], other.stack[depth]
    if file != other_file or not linecache.getlines(file):
        return True
    if any(map(_loops, step.stack[depth + 1 :])):
        return other_line > line or _shares_a_loop(step, other)
    loops = _loops(step.stack[depth])
    left = [loop for loop in loops if other_line not in loop]
    return bool(left) and (other_line > line or len(left) < len(loops))


def _shares_a_loop(step: Call, other: Call) -> bool:
    depth = _parting(step, other)
    around = any(map(_loops, step.stack[:depth]))
    return around or any(other.stack[depth][1] in loop for loop in _loops(step.stack[depth]))


def _parting(one: Call, other: Call) -> int:
    """The depth of the first frames that differ, or of the last that both have."""
    pairs = list(zip(one.stack, other.stack, strict=False))
    return next((depth for depth, (a, b) in enumerate(pairs) if a != b), len(pairs) - 1)


def _loops(place: Place) -> list[range]:
    """The lines of each loop around a place."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(place[0]))))
    except (SyntaxError, ValueError):
        return []
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    spans = (range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops)
    return [span for span in spans if place[1] in span]
