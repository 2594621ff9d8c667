"""Runs of a flattened tensor, and the rectangular chunks that they are stored as."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Key = tuple[str | int, ...]
Shape = tuple[int, ...]
# The global ranks whose pieces make up one tensor. Empty for a value that a rank has to itself.
Sharers = tuple[int, ...]

_BY_RANK = "ranks"


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `start + data.numel()` of a flattened tensor of this `shape`."""

    data: torch.Tensor
    shape: Shape
    start: int = 0
    sharers: Sharers = ()

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Piece:
        return cls(tensor.detach(), tuple(tensor.shape))

    @classmethod
    def if_tensor(cls, value: object) -> object:
        return cls.whole(value) if isinstance(value, torch.Tensor) else value


def dotted(key: Key) -> str:
    """The flat name under which DCP files a key."""
    return ".".join(map(str, key))


def of_rank(key: Key, rank: int) -> Key:
    """Where one rank's value is stored, if the ranks do not all hold the same one."""
    return (_BY_RANK, str(rank), *key)  # DCP would take an int for an index into a list


def split_rank(stored: Key) -> tuple[Key, int | None]:
    """The inverse of `of_rank`. The rank is None for any other key."""
    if stored[0] == _BY_RANK:
        return stored[2:], int(stored[1])
    return stored, None


def chunks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Offsets and sizes of the few boxes, each itself a run, that make up a run, in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    row = math.prod(inner)
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *[0] * len(inner)), (rows, *inner)
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offsets, sizes in chunks(inner, within, end):
                yield (index, *offsets), (1, *sizes)
            start = index * row + end


def flat_index(shape: Sequence[int], offsets: Sequence[int]) -> int:
    index = 0
    for size, offset in zip(shape, offsets, strict=True):
        index = index * size + offset
    return index
