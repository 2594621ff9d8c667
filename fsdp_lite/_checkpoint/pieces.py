"""Runs of a flattened tensor, and the keys that they are stored under."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._boxes import Shape as Shape
from .._training import dispatch
from .._training.fsdp_tensor import FSDPTensor, whole_run
from .._training.guards import unguarded

Key = tuple[str | int, ...]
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
    def of(cls, tensor: torch.Tensor) -> Piece:
        """What this rank holds of it. Only a slice or transpose of a sharded one is gathered."""
        if run := whole_run(tensor):
            group = run.cut.live_groups().shard
            assert group is not None
            sharers = tuple(dist.get_process_group_ranks(group))
            return cls(run.shard, tuple(tensor.shape), run.cut.edges.span.start, sharers)
        if isinstance(tensor, FSDPTensor):
            tensor = dispatch.gather(tensor, "save_checkpoint")
        with unguarded():
            return cls(tensor.detach(), tuple(tensor.shape))

    @classmethod
    def if_tensor(cls, value: object) -> object:
        return cls.of(value) if isinstance(value, torch.Tensor) else value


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


def flat_index(shape: Sequence[int], offsets: Sequence[int]) -> int:
    index = 0
    for size, offset in zip(shape, offsets, strict=True):
        index = index * size + offset
    return index
