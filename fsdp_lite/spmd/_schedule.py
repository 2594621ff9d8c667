"""Order a listing's steps so that all-reduces run beside the ops that they do not need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._sharding.plan import Kind
from ._listing import Move, Op, Value

# How many steps an all-reduce may pass: enough for two matmuls with their views. The inputs of
# those stay in memory meanwhile, so without a limit the peak would grow with the model's depth.
_REACH = 16


@dataclass(frozen=True)
class Wait:
    """The end of a move, after which its output can be used."""

    move: Move


def schedule(steps: Sequence[Op | Move]) -> Iterator[Op | Move | Wait]:
    """Gives each move a `Wait`, which comes before the next move.

    An all-reduce starts before the last few ops that it does not need, such as those for the
    weights' gradients, and is waited for after them. Moves and random ops, which communicate, keep
    their order.
    """
    stretch: list[Op | Move] = []  # since the last all-reduce
    for step in steps:
        stretch.append(step)
        if isinstance(step, Move) and step.step.kind is Kind.ALL_REDUCE:
            first, passed = _split(stretch[-_REACH - 1 :])
            yield from _blocking([*stretch[: -_REACH - 1], *first[:-1]])
            yield step
            yield from passed
            yield Wait(step)
            stretch = []
    yield from _blocking(stretch)


def _blocking(steps: Sequence[Op | Move]) -> Iterator[Op | Move | Wait]:
    for step in steps:
        yield step
        if isinstance(step, Move):
            yield Wait(step)


def _split(steps: Sequence[Op | Move]) -> tuple[list[Op | Move], list[Op]]:
    """The steps that the moves and random ops need, these included, and the rest."""
    needed: set[Value | None] = set()
    first: list[Op | Move] = []
    rest: list[Op] = []
    for step in reversed(steps):
        if isinstance(step, Move) or step.is_random or needed.intersection(step.outputs):
            needed.update(step.inputs)
            first.append(step)
        else:
            rest.append(step)
    return first[::-1], rest[::-1]
