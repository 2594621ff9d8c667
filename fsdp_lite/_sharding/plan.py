"""Choose the collectives that turn one layout into another. Needs no process group."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from enum import Enum

from .layout import Layout
from .placements import PARTIAL, REPLICATE, Partial, Replicate


class Kind(Enum):
    LOCAL = "local"  # each rank cuts out, or pads with zeros, what it has
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"


@dataclass(frozen=True)
class Step:
    kind: Kind
    source: Layout
    target: Layout
    # Ranks that differ only along these mesh dims talk to each other. None: between two meshes.
    axes: tuple[int, ...] | None

    @property
    def traffic(self) -> float:
        """About how many elements each rank receives."""
        if self.kind is Kind.LOCAL:
            return 0.0
        numel = math.prod(self.source.shape)
        if self.axes is None:
            return numel / self.target.parts
        team = math.prod(self.source.mesh.shape[axis] for axis in self.axes)
        if self.kind is Kind.ALL_REDUCE:
            return 2 * numel / self.source.parts * (team - 1) / team
        terms = math.prod(
            self.source.mesh.shape[axis]
            for axis in self.source.mesh_dims(Partial)
            if axis in self.axes
        )
        return numel / self.target.parts * terms * (team - 1) / team


@functools.lru_cache(maxsize=16384)
def plan(source: Layout, target: Layout) -> tuple[Step, ...]:
    """At most one all-reduce and one exchange of boxes."""
    if source == target:
        return ()
    if 0 in source.shape:
        return (Step(Kind.LOCAL, source, target, ()),)
    if source.mesh != target.mesh:
        return _between_meshes(source, target)
    reduced = tuple(a for a in source.mesh_dims(Partial) if a in target.mesh_dims(Replicate))
    if not reduced:
        return (_exchange(source, target),)
    # All-reduce on whichever side of the exchange the local tensors are smaller.
    if source.parts >= target.parts:
        middle = source.replaced(reduced, REPLICATE)
        return (Step(Kind.ALL_REDUCE, source, middle, reduced), *plan(middle, target))
    middle = target.replaced(reduced, PARTIAL)
    return (*plan(source, middle), Step(Kind.ALL_REDUCE, middle, target, reduced))


def _exchange(source: Layout, target: Layout) -> Step:
    leaving: set[int] = set()  # mesh dims whose chunks the target does not keep
    recut = False  # a tensor dim is split again, by other mesh dims
    for dim in range(len(source.shape)):
        old, new = (
            [axis for axis in layout.splitters(dim) if layout.mesh.shape[axis] > 1]
            for layout in (source, target)
        )
        while old and new and old[0] == new[0]:
            del old[0], new[0]
        leaving.update(old)
        recut |= bool(old and new)
    # A chunk or a term is already a term of the target's sum, and can stay where it is.
    stays = set(target.mesh_dims(Partial))
    leaving -= stays
    summed = set(source.mesh_dims(Partial)) - stays
    if not leaving:
        kind = Kind.REDUCE_SCATTER if summed else Kind.LOCAL
    elif not summed and leaving <= set(target.mesh_dims(Replicate)):
        kind = Kind.ALL_GATHER
    else:
        kind = Kind.ALL_TO_ALL
    if recut and kind is not Kind.LOCAL:
        kind = Kind.ALL_TO_ALL  # many overlaps are empty, and the others would send padding
    return Step(kind, source, target, tuple(sorted(leaving | summed)))


def _between_meshes(source: Layout, target: Layout) -> tuple[Step, ...]:
    if source.mesh_dims(Partial) and target.mesh_dims(Replicate):
        # Or every replica would fetch every term.
        return (*plan(source, source.summed()), *plan(source.summed(), target))
    at_hand = not source.mesh_dims(Partial) and all(
        _has_its_box(rank, source, target) for rank in target.mesh.ranks
    )
    return (Step(Kind.LOCAL if at_hand else Kind.ALL_TO_ALL, source, target, None),)


def _has_its_box(rank: int, source: Layout, target: Layout) -> bool:
    has, needs = source.box(rank), target.box(rank)
    if needs is None or needs.numel == 0 or not target.leads(rank, target.mesh_dims(Partial)):
        return True
    return has is not None and has.overlap(needs) == needs
