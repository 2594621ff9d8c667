"""Show a listing, and the collectives in it."""

from __future__ import annotations

from .._sharding.placements import ProcessMesh, Replicate
from .._sharding.plan import Kind
from ._graph import instances
from ._listing import Collective, Listing, Move, Op, Value

_HEADER = ["phase", "value", "op", "shape", "layout", "note"]


def collectives_of(step: Op | Move) -> list[Collective]:
    if isinstance(step, Move):
        if step.step.kind is Kind.LOCAL:
            return []
        return [Collective(step.step.kind.value, step.phase, step.step.axes or ())]
    drawn = [v.layout for v in step.outputs if v and step.is_random and v.shape.numel()]
    return [
        Collective("broadcast", step.phase, axes)
        for layout in drawn
        if (axes := layout.mesh_dims(Replicate))
    ]


def table(listing: Listing, mesh: ProcessMesh) -> str:
    roles: dict[Value, list[str]] = {}
    for value in instances(Value, listing.result):
        roles.setdefault(value, []).append("result")
    for name, value in listing.grads.items():
        roles.setdefault(value, []).append(f"grad of {name}")

    def row(phase: str, value: Value, op: str, notes: list[str]) -> list[str]:
        note = "; ".join(notes + roles.get(value, []))
        return [phase, value.name, op, str(value.layout.shape), str(list(value.placements)), note]

    rows = [_HEADER]
    rows += [row("input", value, "", []) for value in listing.inputs.values()]
    rows += [row("input", value, "constant", []) for value in listing.constants]
    for step in listing.steps:
        notes = [f"{c.op} over mesh {_dims(c.mesh_dims)}" for c in collectives_of(step)[:1]]
        if isinstance(step, Op) and not step.has_rule:
            notes.insert(0, "no rule: inputs replicated")
        name = step.name if isinstance(step, Op) else "reshard"
        call = f"{name}({', '.join(value.name for value in step.inputs)})"
        if not any(step.outputs):
            rows.append([step.phase, "", call, "", "", "; ".join(notes)])
        for value in filter(None, step.outputs):
            rows.append(row(step.phase, value, call, notes))
            call, notes = '"', []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]
    found = [collective for step in listing.steps for collective in collectives_of(step)]
    totals = [
        f"{phase} collectives: {', '.join(c.op for c in found if c.phase == phase) or 'none'}"
        for phase in (["forward", "backward"] if listing.grads else ["forward"])
    ]
    return "\n".join([f"Program on {mesh}", *lines, *totals])


def _dims(axes: tuple[int, ...]) -> str:
    return f"dim {axes[0]}" if len(axes) == 1 else f"dims {', '.join(map(str, axes))}"
