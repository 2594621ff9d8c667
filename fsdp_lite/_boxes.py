"""Divides a run of a flattened tensor into the rectangular chunks that checkpoints store."""

from __future__ import annotations

import math
from collections.abc import Iterator

Shape = tuple[int, ...]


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
