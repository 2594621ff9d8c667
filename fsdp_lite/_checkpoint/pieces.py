"""Runs of a flattened tensor, and the rectangular chunks that they are stored as."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Key = tuple[str | int, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `start + data.numel()` of a flattened tensor of this `shape`."""

    data: torch.Tensor
    shape: Shape
    start: int = 0

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Piece:
        return cls(tensor.detach(), tuple(tensor.shape))

    @classmethod
    def if_tensor(cls, value: object) -> object:
        return cls.whole(value) if isinstance(value, torch.Tensor) else value


def dotted(key: Key) -> str:
    """The flat name under which DCP files a key."""
    return ".".join(map(str, key))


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
