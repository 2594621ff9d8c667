"""The bytes of a storage that a tensor covers, and whether two tensors share any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_MOST_STEPS = 2000  # of one comparison; beyond this, regions are taken to be apart


class Region(NamedTuple):
    """A run of `run` bytes at `start`, repeated along each of `repeats`."""

    start: int
    run: int
    repeats: tuple[tuple[int, int], ...] = ()  # (stride in bytes, count), the widest stride last

    @property
    def stop(self) -> int:
        return self.start + self.run + sum(stride * (count - 1) for stride, count in self.repeats)


WHOLE = Region(0, 1 << 62)


def region(offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Region:
    """The region of a strided tensor. `offset` and `strides` are in elements, as in torch."""
    if 0 in shape:
        return Region(0, 0)
    run = 1
    repeats: list[tuple[int, int]] = []
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if stride <= run and not repeats:
            run += stride * (count - 1)
        elif count > 1:
            repeats.append((stride * itemsize, count))
    return Region(offset * itemsize, run * itemsize, tuple(repeats))


def overlap(one: Region, other: Region) -> bool:
    """Whether the regions share a byte. Two columns of a matrix do not."""
    if not one.run or not other.run:
        return False
    pairs = [(one, other)]
    for _ in range(_MOST_STEPS):
        if not pairs:
            break
        a, b = pairs.pop()
        if a.start >= b.stop or b.start >= a.stop:
            continue
        if not a.repeats and not b.repeats:
            return True
        if a.repeats[-1:] < b.repeats[-1:]:
            a, b = b, a
        stride, count = a.repeats[-1]
        row, first = a._replace(repeats=a.repeats[:-1]), 0
        if b.repeats and b.repeats[-1][0] == stride:
            # Both repeat alike, so only the distance between two of their rows matters.
            b, first = b._replace(repeats=b.repeats[:-1]), 1 - b.repeats[-1][1]
        first = max(first, (b.start - row.stop) // stride + 1)
        last = min(count - 1, (b.stop - row.start - 1) // stride, first + _MOST_STEPS)
        pairs += [(row._replace(start=row.start + i * stride), b) for i in range(first, last + 1)]
    return False
