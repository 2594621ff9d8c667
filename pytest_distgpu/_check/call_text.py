"""How a report shows one call: what it is, where it was made, and on which group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .._core.stacks import name_ranks, short_path
from .log_format import NEW_GROUP, POINT_TO_POINT, Call

WAYS_OUT_ON_GLOO = (
    "This ran on gloo and was judged by NCCL's rules. If it is meant for gloo, give the test\n"
    'device="cpu" or backend="gloo", or open a gloo group in it, and do not ask for strict.\n'
    "strict=False turns off these rules and the search for missing waits."
)
_ENDINGS = {1: "st", 2: "nd", 3: "rd"}


@dataclass(frozen=True)
class Finding:
    """A fault that the check has found, with its first line and the rest of its report."""

    summary: str
    text: str
    ranks: tuple[int, ...]  # those at fault first


def describe(call: Call) -> str:
    if call.op == NEW_GROUP:
        return f"{NEW_GROUP}({list(call.listed)})"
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
    return f"{call.name}({', '.join(filter(None, parts))})"


def where(call: Call) -> str:
    place = f"{short_path(call.file)}:{call.line}" if call.file else "a background thread"
    if call.file and call.via and call.via not in (call.op, f"i{call.op}"):
        place += f" in {call.via}()"
    return f"{place}, while handling {call.handling}" if call.handling else place


def group_name(call: Call) -> str:
    """Names a group by its label or, among those with its members, by the order of making."""
    gpu = " (on the GPU)" * call.on_gpu
    if call.label:
        return f"the {call.label} group of {name_ranks(call.members)}{gpu}"
    number = int(call.group.partition("#")[2].partition("/")[0] or 1)
    ending = "th" if number % 100 in (11, 12, 13) else _ENDINGS.get(number % 10, "th")
    which = f"{number}{ending} " * (number > 1)
    return f"the {which}group of {name_ranks(call.members)}{gpu}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def ways_out(call: Call) -> str:
    """The end of a report by NCCL's rules: how to have the test judged otherwise."""
    if call.on_gpu:
        return "strict=False turns NCCL's rules off for a test."
    return WAYS_OUT_ON_GLOO
