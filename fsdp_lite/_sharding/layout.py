"""Which part of a tensor each rank holds. Pure arithmetic, with no process group.

whole:  the tensor as one process would hold it.
box:    a rectangular part of the whole.
local:  the plain tensor that holds a rank's box.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .placements import (
    REPLICATE,
    Partial,
    Placement,
    ProcessMesh,
    Shard,
    as_int,
    as_placements,
)

Shape = tuple[int, ...]
DimsMapping = list[int | tuple[int, ...]]


@dataclass(frozen=True)
class Box:
    offsets: Shape
    sizes: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(
            min(mine, theirs) - start
            for mine, theirs, start in zip(self._stops(), other._stops(), starts, strict=True)
        )
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def index(self, within: Box | None = None) -> tuple[slice, ...]:
        """The subscript that cuts this box from a tensor holding `within`, or the whole."""
        origin = within.offsets if within else (0,) * len(self.sizes)
        return tuple(
            slice(start - zero, stop - zero)
            for start, stop, zero in zip(self.offsets, self._stops(), origin, strict=True)
        )

    def _stops(self) -> Shape:
        return tuple(start + size for start, size in zip(self.offsets, self.sizes, strict=True))


@dataclass(frozen=True)
class Layout:
    """A shape spread over a mesh. `make_layout` builds one from what a user wrote."""

    mesh: ProcessMesh
    placements: tuple[Placement, ...]  # one per mesh dim, with no negative tensor dim
    shape: Shape

    def placed(self, placements: Iterable[Placement]) -> Layout:
        return Layout(self.mesh, tuple(placements), self.shape)

    def replaced(self, axes: Container[int], placement: Placement) -> Layout:
        """This layout with that placement along those mesh dims."""
        return self.placed(placement if a in axes else p for a, p in enumerate(self.placements))

    def replicated(self) -> Layout:
        return self.placed([REPLICATE] * self.mesh.ndim)

    def summed(self) -> Layout:
        """This layout once its pending sums are done."""
        return self.placed(REPLICATE if isinstance(p, Partial) else p for p in self.placements)

    def mesh_dims(self, kind: type[Placement]) -> tuple[int, ...]:
        """The mesh dims with that kind of placement. One of a single rank changes nothing."""
        return tuple(
            axis
            for axis, placement in enumerate(self.placements)
            if isinstance(placement, kind) and self.mesh.shape[axis] > 1
        )

    def splitters(self, dim: int) -> tuple[int, ...]:
        """The mesh dims that split a tensor dim. Each splits the chunks of the one before."""
        return tuple(
            axis for axis, p in enumerate(self.placements) if isinstance(p, Shard) and p.dim == dim
        )

    @property
    def is_partial(self) -> bool:
        return any(isinstance(placement, Partial) for placement in self.placements)

    @property
    def parts(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.mesh_dims(Shard))

    @property
    def dims_mapping(self) -> DimsMapping:
        found = [self.splitters(dim) for dim in range(len(self.shape))]
        return [axes if len(axes) > 1 else axes[0] if axes else -1 for axes in found]

    def box(self, rank: int) -> Box | None:
        """What a rank holds, or None if the mesh leaves it out."""
        return _box(self, rank)

    def leads(self, rank: int, axes: Iterable[int]) -> bool:
        """Whether a member of the mesh comes first along all those mesh dims."""
        coordinate = coordinates(self.mesh)[rank]
        return all(coordinate[axis] == 0 for axis in axes)


def chunk(size: int, count: int, index: int) -> tuple[int, int]:
    """Start and length of a chunk, as `torch.chunk` cuts them, with empty ones at the end."""
    step = -(-size // count)
    start = min(index * step, size)
    return start, min(step, size - start)


@functools.lru_cache(maxsize=16384)
def _box(layout: Layout, rank: int) -> Box | None:
    coordinate = coordinates(layout.mesh).get(rank)
    if coordinate is None:
        return None
    offsets, sizes = [0] * len(layout.shape), list(layout.shape)
    for placement, count, index in zip(
        layout.placements, layout.mesh.shape, coordinate, strict=True
    ):
        if isinstance(placement, Shard):
            start, sizes[placement.dim] = chunk(sizes[placement.dim], count, index)
            offsets[placement.dim] += start
    return Box(tuple(offsets), tuple(sizes))


@functools.lru_cache(maxsize=256)
def coordinates(mesh: ProcessMesh) -> dict[int, tuple[int, ...]]:
    return dict(zip(mesh.ranks, itertools.product(*map(range, mesh.shape)), strict=True))


@functools.lru_cache(maxsize=1024)
def teams(mesh: ProcessMesh, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The sets of ranks that differ only along those mesh dims, each in mesh order."""
    found: dict[tuple[int, ...], list[int]] = {}
    for rank, coordinate in coordinates(mesh).items():
        rest = tuple(index for axis, index in enumerate(coordinate) if axis not in axes)
        found.setdefault(rest, []).append(rank)
    return tuple(map(tuple, found.values()))


def as_shape(size: Any) -> Shape:
    """Read `(2, 3)`, `((2, 3),)` or `2`, as torch's constructors do."""
    if not isinstance(size, Sequence):
        size = (size,)
    if len(size) == 1 and isinstance(size[0], tuple | list):
        size = size[0]
    shape = tuple(as_int(length, "a size") for length in size)
    if any(length < 0 for length in shape):
        raise ValueError(f"sizes cannot be negative: {shape}")
    return shape


def wrap_dims(placements: Any, shape: Shape) -> tuple[Placement, ...]:
    """Check placements against a shape, and count their dims from the front."""
    ndim = len(shape)
    checked = as_placements(placements)
    for placement in checked:
        if isinstance(placement, Shard) and not -ndim <= placement.dim < ndim:
            fix = f"use a dim from {-ndim} to {ndim - 1}" if ndim else "a scalar cannot be split"
            raise IndexError(f"dim {placement.dim} is out of range for shape {shape}: {fix}")
    return tuple(Shard(p.dim % ndim) if isinstance(p, Shard) else p for p in checked)


def make_layout(mesh: ProcessMesh, placements: Any, shape: Shape) -> Layout:
    checked = wrap_dims(placements, shape)
    if len(checked) != mesh.ndim:
        raise ValueError(
            f"{mesh} is {mesh.ndim}-D and takes one placement per mesh dim, "
            f"but got {len(checked)}: {list(checked)}"
        )
    return Layout(mesh, checked, shape)
