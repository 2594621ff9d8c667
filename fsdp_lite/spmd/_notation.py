"""The einsum-like notation of rules."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._sharding.layout import Box, Shape

_TERM = r"[^\W\d]*(?:\.\.\.[^\W\d]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*->{_TERM}(?:,{_TERM})*")


@dataclass(frozen=True)
class Rule:
    """How an op may be split.

    `equation` has a term per tensor argument and per output, and a letter per dim, as in
    `"mk,kn->mn"`. Dims that share a letter are split together. An output that lacks a letter is
    a sum over it. `_` is a dim that must stay whole, and `...` is any dims, broadcast.

    `linear` lists the sets of tensor arguments that the op is linear in, taken together:
    `[(0, 1)]` for add, `[(0,), (1,)]` for mul. Only these let a `Partial` through.

    `local(shards, *args, **kwargs)` runs on each rank in place of the op, if that needs to know
    which parts the rank holds.
    """

    equation: str
    linear: Sequence[Sequence[int]] = ()
    local: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.equation, str) or not _EQUATION.fullmatch(_bare(self.equation)):
            raise ValueError(
                f"malformed equation {self.equation!r}: write one term of letters, _ or ... "
                'per tensor, as in "mk,kn->mn"'
            )
        count = self.equation.partition("->")[0].count(",") + 1
        if not isinstance(self.linear, Sequence) or not all(
            isinstance(group, Sequence) and all(index in range(count) for index in group)
            for group in self.linear
        ):
            raise ValueError(
                f"linear must list sets of positions among the {count} inputs of "
                f"{self.equation!r}, such as [(0,)], not {self.linear!r}"
            )


class SizeRule(Rule):
    """A rule whose `local` reads the sizes of the shards, but not their offsets."""


class ReshapeRule(SizeRule):
    """The rule of an op that keeps the elements in order: all dims together are one letter."""


def takes_strided_shards(rule: Rule) -> bool:
    """A strided shard has no one offset, so only ops that need none can run on it."""
    return rule.local is None or isinstance(rule, SizeRule)


@dataclass(frozen=True)
class Shards:
    """The `offsets` and `sizes` of this rank's part of each tensor argument and output."""

    inputs: tuple[Box, ...]
    outputs: tuple[Box, ...]


class Span(NamedTuple):
    """A dim that carries a letter, or a part of one."""

    dim: int
    size: int
    outer: int = 1  # the product of the letter's earlier dims


Labels = list[str | None]


def spans_of(
    rule: Rule, inputs: Sequence[Shape], outputs: Sequence[Shape | None]
) -> list[dict[str, tuple[Span, ...]]]:
    """For each input and then each output, the dims that carry each of its letters."""
    shapes = [*inputs, *(shape or () for shape in outputs)]
    if isinstance(rule, ReshapeRule):
        return [{"a": _all_dims(shape)} if math.prod(shape) > 1 else {} for shape in shapes]
    left, _, right = _bare(rule.equation).partition("->")
    labels = _label(left.split(",") if left or inputs else [], inputs, "tensor arguments")
    labels += _label(right.split(","), outputs, "outputs")
    tensors = [
        {letter: Span(dim, shape[dim]) for dim, letter in enumerate(letters) if letter}
        for letters, shape in zip(labels, shapes, strict=True)
    ]
    # An input dim of size 1 is broadcast along these, so every rank needs its one element.
    wide = {letter for spans in tensors for letter, span in spans.items() if span.size != 1}
    return [
        {
            letter: (span,)
            for letter, span in spans.items()
            if index >= len(inputs) or span.size != 1 or letter not in wide
        }
        for index, spans in enumerate(tensors)
    ]


def _all_dims(shape: Shape) -> tuple[Span, ...]:
    return tuple(Span(d, size, math.prod(shape[:d])) for d, size in enumerate(shape) if size > 1)


def _bare(equation: str) -> str:
    return "".join(equation.split())


def _label(terms: list[str], shapes: Sequence[Shape | None], what: str) -> list[Labels]:
    if len(terms) != len(shapes):
        raise ValueError(f"it has {len(terms)} terms for {len(shapes)} {what}")
    found: list[Labels] = []
    for term, shape in zip(terms, shapes, strict=True):
        if shape is None:
            found.append([])
            continue
        head, dots, tail = term.partition("...")
        spare = len(shape) - len(head) - len(tail)
        if spare < 0 or (spare and not dots):
            raise ValueError(f"its term {term!r} does not fit shape {shape}")
        # Counted from the right, as broadcasting aligns them.
        names = [*head, *(f".{back}" for back in range(spare, 0, -1)), *tail]
        letters = [name for name in names if name != "_"]
        if len(set(letters)) < len(letters):
            raise ValueError(f"its term {term!r} repeats a letter")
        found.append([None if name == "_" else name for name in names])
    return found
