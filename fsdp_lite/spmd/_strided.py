"""Splits of a dim that a reshape has merged with others.

Merging batch and heads leaves a rank that had some heads with a piece of every batch entry. That
is no chunk of the merged dim, but it is a chunk of one *factor* of it. Seen in a shape that has
each such factor as a dim, the layout is a plain one, and moves as any other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._sharding.layout import Box, Layout, chunk
from .._sharding.placements import PARTIAL, REPLICATE, Placement, Shard
from .._sharding.plan import Kind, Step, plan


class Factor(NamedTuple):
    """The middle dim, when a dim is seen as `(outer, length, -1)`."""

    outer: int
    length: int

    def coarsest(self, counts: tuple[int, ...]) -> Factor:
        """The shortest factor that gives the same parts when split by each count in turn."""
        return Factor(self.outer, _coarsest(self.length, counts))

    def precedes(self, other: Factor) -> bool:
        """Whether one shape can have both as dims, in this order."""
        return other.outer > self.outer and other.outer % (self.outer * self.length) == 0


@functools.lru_cache(maxsize=4096)
def _coarsest(length: int, counts: tuple[int, ...]) -> int:
    parts = [length]
    for count in counts:
        parts = [chunk(part, count, index)[1] for part in parts for index in range(count)]
    return length // math.gcd(*parts) if length else 0


@dataclass(frozen=True, repr=False)
class StridedShard(Shard):
    """With dim `dim` seen as `(outer, length, -1)`, each rank holds a chunk of the middle one.

    Mesh dims that split the same factor nest, as they do for `Shard`.
    """

    outer: int
    length: int

    def __repr__(self) -> str:
        return f"StridedShard({self.dim}, outer={self.outer}, length={self.length})"


def strided_shards(layouts: Iterable[Layout]) -> list[StridedShard]:
    return [p for layout in layouts for p in layout.placements if isinstance(p, StridedShard)]


def unstrided(layout: Layout) -> list[Layout]:
    """The closest layouts that a ShardedTensor can have."""
    return [
        layout.placed(REPLICATE if isinstance(p, StridedShard) else p for p in layout.placements),
        layout.placed(Shard(p.dim) if isinstance(p, Shard) else p for p in layout.placements),
    ]


def local_box(layout: Layout, rank: int) -> Box | None:
    """`layout.box(rank)`. A strided dim has its local size, and the offset of its first piece."""
    if not strided_shards([layout]):
        return layout.box(rank)
    lengths = _common_factors(layout)
    box = _factored(layout, lengths).box(rank)
    if box is None:
        return None
    parts = zip(box.offsets, box.sizes, strict=True)
    offsets, sizes = [0] * len(lengths), [1] * len(lengths)
    for dim, factors in enumerate(lengths):
        for length, (offset, size) in zip(factors, parts, strict=False):
            offsets[dim] = offsets[dim] * length + offset
            sizes[dim] *= size
    return Box(tuple(offsets), tuple(sizes))


@functools.lru_cache(maxsize=16384)
def plan_moves(source: Layout, target: Layout) -> tuple[tuple[Step, Layout], ...]:
    """The steps from one layout to another, each with the layout that it reaches.

    A step's own layouts may see the tensor in another shape.
    """
    if source == target or not strided_shards([source, target]):
        return tuple((step, step.target) for step in plan(source, target))
    lengths = _common_factors(source, target)
    if not all(lengths):
        whole = source.placed(
            REPLICATE if isinstance(p, Shard) and not lengths[p.dim] else p
            for p in source.placements
        )
        return (*plan_moves(source, whole), *plan_moves(whole, target))
    start, end = _factored(source, lengths), _factored(target, lengths)
    *earlier, last = plan(start, end) or (Step(Kind.LOCAL, start, end, ()),)
    if not earlier:
        return ((last, target),)
    (first,) = earlier
    if first.kind is Kind.ALL_REDUCE:
        middle = source.replaced(first.axes or (), REPLICATE)
    else:
        middle = target.replaced(last.axes or (), PARTIAL)
    return (first, middle), (last, target)


def _split_factors(layout: Layout, dim: int) -> dict[int, Factor]:
    """By mesh dim, the factor of that tensor dim which it splits."""
    axes = {a: layout.placements[a] for a in layout.splitters(dim) if layout.mesh.shape[a] > 1}
    found = {}
    for axis, p in axes.items():
        counts = tuple(layout.mesh.shape[other] for other in axes if axes[other] == p)
        whole = Factor(1, layout.shape[dim])
        factor = Factor(p.outer, p.length) if isinstance(p, StridedShard) else whole
        found[axis] = factor.coarsest(counts)
    return found


def _common_factors(*layouts: Layout) -> list[list[int]]:
    """Per dim, the lengths to divide it into so that all the layouts are plain, if any do."""
    lengths = [[size] for size in layouts[0].shape]
    for dim in {p.dim for p in strided_shards(layouts)}:
        factors = sorted({f for layout in layouts for f in _split_factors(layout, dim).values()})
        ends = [end for f in factors for end in (f.outer, f.outer * f.length)]
        bounds = sorted({1, *ends, layouts[0].shape[dim]})
        fits = all(a.precedes(b) for a, b in itertools.pairwise(factors))
        lengths[dim] = [b // a for a, b in itertools.pairwise(bounds)] if fits else []
    return lengths


def _factored(layout: Layout, lengths: list[list[int]]) -> Layout:
    """The plain layout of the tensor, with its dims divided into those lengths."""
    placements: list[Placement] = [
        REPLICATE if isinstance(p, Shard) else p for p in layout.placements
    ]
    shape: list[int] = []
    for dim, factors in enumerate(lengths):
        outers = [math.prod(factors[:index]) for index in range(len(factors))]
        for axis, factor in _split_factors(layout, dim).items():
            placements[axis] = Shard(len(shape) + outers.index(factor.outer))
        shape += factors
    return Layout(layout.mesh, tuple(placements), tuple(shape))
