"""This package's own communication, on any backend, without pickle or numpy.

Every function is a collective, over the default group unless it is given another.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"


def _device(group: Group = None) -> torch.device:
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def _all_gather(tensor: torch.Tensor, group: Group = None) -> list[torch.Tensor]:
    tensor = tensor.to(_device(group))
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    return parts


def gather(value: Any, group: Group = None) -> list[Any]:
    """Returns each rank's `value`, which JSON can hold."""
    data = b"" if value is None else json.dumps(value).encode()
    longest = max(int(size) for size in _all_gather(torch.tensor([len(data)]), group))
    if not longest:
        return [None] * dist.get_world_size(group)
    padded = bytearray((data or b"null").ljust(max(longest, len(b"null"))))
    parts = _all_gather(torch.frombuffer(padded, dtype=torch.uint8), group)
    return [json.loads(bytes(part.tolist())) for part in parts]


def gather_uneven(flat: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Returns each rank's 1-D tensor, on the CPU. `sizes` has their lengths."""
    parts = _all_gather(torch.cat([flat, flat.new_zeros(max(sizes) - len(flat))]))
    return [part[:size].cpu() for part, size in zip(parts, sizes, strict=True)]


def on_any_rank(condition: bool) -> bool:
    """Returns whether the condition holds on at least one rank."""
    return any(map(bool, _all_gather(torch.tensor([int(condition)]))))


def keep_maximum(tensor: torch.Tensor) -> None:
    """Replaces each element with the largest that any rank has there."""
    reduced = tensor.to(_device())
    dist.all_reduce(reduced, dist.ReduceOp.MAX)
    tensor.copy_(reduced)


def from_rank(tensor: torch.Tensor, rank: int = 0, group: Group = None) -> torch.Tensor:
    """Returns a new tensor with the value that `tensor` has on the given global rank."""
    if tensor.is_sparse:
        return from_rank(tensor.to_dense(), rank, group).to_sparse(tensor.sparse_dim())
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=_device(group))
    copy.copy_(tensor.detach())
    if copy.numel():
        # As bytes, since no backend knows every dtype.
        dist.broadcast(copy.view(-1).view(torch.uint8), rank, group)
    return torch.empty_like(tensor).copy_(copy)
