"""The einsum-like notation of rules, and the ways to run an op that follow from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._sharding.layout import Box, Shape, chunk
from .._sharding.placements import PARTIAL, REPLICATE, Placement, Shard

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


@dataclass(frozen=True)
class Shards:
    """The `offsets` and `sizes` of this rank's part of each tensor argument and output."""

    inputs: tuple[Box, ...]
    outputs: tuple[Box, ...]


@dataclass(frozen=True)
class Way:
    """Placements along one mesh dim under which ranks run the op without talking."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    letter: str | None = None  # what it splits
    sizes: frozenset[int] = frozenset()  # of the dims with that letter
    passes: tuple[int, ...] = ()  # the inputs whose Partial it lets through


Labels = list[str | None]


def replicated(inputs: int, outputs: int) -> Way:
    return Way((REPLICATE,) * inputs, (REPLICATE,) * outputs)


def ways(rule: Rule, inputs: Sequence[Shape], outputs: Sequence[Shape | None]) -> list[Way]:
    left, _, right = _bare(rule.equation).partition("->")
    ins = _label(left.split(",") if left or inputs else [], inputs, "tensor arguments")
    outs = _label(right.split(","), outputs, "outputs")
    sizes: dict[str, set[int]] = {}
    for labels, shape in zip(ins + outs, [*inputs, *outputs], strict=True):
        for letter, size in zip(labels, shape or (), strict=True):
            if letter:
                sizes.setdefault(letter, set()).add(size)
    for labels, shape in zip(ins, inputs, strict=True):
        for dim, letter in enumerate(labels):
            if letter and shape[dim] == 1 and sizes[letter] != {1}:
                labels[dim] = None  # broadcast: every rank needs the one element
    found = [replicated(len(ins), len(outs))]
    for letter, lengths in sizes.items():
        split = {index for index, labels in enumerate(ins) if letter in labels}
        sums = any(
            letter not in labels for labels, s in zip(outs, outputs, strict=True) if s is not None
        )
        # What is added to a sum, such as a bias, must be added on one rank only.
        addends = {i for group in rule.linear if sums and split & set(group) for i in group}
        found.append(
            Way(
                tuple(
                    _place(letter, labels, PARTIAL if index in addends else REPLICATE)
                    for index, labels in enumerate(ins)
                ),
                tuple(_place(letter, labels, PARTIAL) for labels in outs),
                letter,
                frozenset(lengths - {1}),
            )
        )
    for group in rule.linear:
        placed = tuple(PARTIAL if index in group else REPLICATE for index in range(len(ins)))
        found.append(Way(placed, (PARTIAL,) * len(outs), passes=tuple(group)))
    return found


def cuts_agree(sizes: frozenset[int], counts: Sequence[int]) -> bool:
    """Whether splitting by each count in turn cuts all those sizes at the same fractions.

    That is when a split survives a reshape: 6 rows of 2 cut in three, as 12 elements.
    """

    def cuts(size: int) -> list[int]:
        lengths = [size]
        for count in counts:
            lengths = [chunk(n, count, index)[1] for n in lengths for index in range(count)]
        return lengths

    if len(sizes) < 2:
        return True
    first, *others = sorted(sizes)
    return first > 0 and all(
        [n * size for n in cuts(first)] == [n * first for n in cuts(size)] for size in others
    )


def _bare(equation: str) -> str:
    return "".join(equation.split())


def _place(letter: str, labels: Labels, otherwise: Placement) -> Placement:
    return Shard(labels.index(letter)) if letter in labels else otherwise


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
