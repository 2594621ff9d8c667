"""The ways to run an op without communicating that follow from its rule."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .._sharding.layout import Shape
from .._sharding.placements import PARTIAL, REPLICATE, Placement, Shard
from ._notation import Rule, Span, spans_of, takes_strided_shards
from ._strided import Factor, StridedShard

# A tensor's placement, or the dims in which the split will fall.
Slot = Placement | tuple[Span, ...]


@dataclass(frozen=True)
class Way:
    """What the ranks along one mesh dim hold while they run an op."""

    slots: tuple[Slot, ...]  # the tensor arguments, then the outputs
    split: tuple[str, Factor] | None = None  # a letter, and which factor of it
    passes: tuple[int, ...] = ()  # the inputs whose Partial it lets through
    may_stride: bool = False


def replicated(tensors: int) -> Way:
    return Way((REPLICATE,) * tensors)


def ways(
    rule: Rule,
    inputs: Sequence[Shape],
    outputs: Sequence[Shape | None],
    strided: Sequence[Sequence[StridedShard]],
) -> list[Way]:
    """`strided` lists, for each input and output, the strided splits that are worth trying."""
    tensors = spans_of(rule, inputs, outputs)
    ins, outs = tensors[: len(inputs)], tensors[len(inputs) :]
    may_stride = takes_strided_shards(rule)
    factors: dict[str, list[Factor]] = {}
    for letters, shards in zip(tensors, strided, strict=True):
        for letter, spans in letters.items():
            for span in spans:
                factors.setdefault(letter, []).append(Factor(span.outer, span.size))
                factors[letter] += [
                    Factor(span.outer * p.outer, p.length) for p in shards if p.dim == span.dim
                ]
    found = [replicated(len(tensors))]
    for letter, candidates in factors.items():
        split = {index for index, letters in enumerate(ins) if letter in letters}
        sums = any(
            letter not in letters for letters, s in zip(outs, outputs, strict=True) if s is not None
        )
        # What is added to a sum, such as a bias, must be added on one rank only.
        addends = {i for group in rule.linear if sums and split & set(group) for i in group}
        slots = tuple(
            letters.get(letter, PARTIAL if index in addends or index >= len(ins) else REPLICATE)
            for index, letters in enumerate(tensors)
        )
        found += [Way(slots, (letter, f), may_stride=may_stride) for f in dict.fromkeys(candidates)]
    for group in rule.linear:
        placed = [PARTIAL if index in group else REPLICATE for index in range(len(ins))]
        found.append(Way((*placed, *[PARTIAL] * len(outs)), passes=tuple(group)))
    return found


def combine(combination: Sequence[Way], mesh_shape: Shape) -> list[tuple[Placement, ...]] | None:
    """Each tensor's placements under one way per mesh dim, or None if those do not go together."""
    counts: dict[tuple[str, Factor] | None, tuple[int, ...]] = {}
    for way, count in zip(combination, mesh_shape, strict=True):
        counts[way.split] = (*counts.get(way.split, ()), count)
    splits = sorted((split[0], split[1].coarsest(counts[split])) for split in counts if split)
    if any(a == b and not f.precedes(g) for (a, f), (b, g) in itertools.pairwise(splits)):
        return None
    columns = []
    for way in combination:
        column = []
        for slot in way.slots:
            placement = _place(way, slot, counts[way.split])
            if placement is None:
                return None
            column.append(placement)
        columns.append(column)
    return list(zip(*columns, strict=True))


def _place(way: Way, slot: Slot, counts: tuple[int, ...]) -> Placement | None:
    """The placement that splits the way's factor, if that lies within one dim of the tensor."""
    if not isinstance(slot, tuple):
        return slot
    assert way.split
    factor = way.split[1].coarsest(counts)
    for span in slot:
        if factor == Factor(span.outer, span.size).coarsest(counts):
            return Shard(span.dim)
        outer, rest = divmod(factor.outer, span.outer)
        fits = not rest and 1 < factor.length <= span.size
        if way.may_stride and fits and span.size % (outer * factor.length) == 0:
            return StridedShard(span.dim, outer, factor.length)
    return None
