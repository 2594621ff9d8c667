"""The check's own communication, on any backend, without pickle or numpy."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist


def _device() -> torch.device:
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def _all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.to(_device())
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def gather(value: Any) -> list[Any]:
    """Each rank's `value`, which JSON can hold."""
    data = b"" if value is None else json.dumps(value).encode()
    longest = max(int(size) for size in _all_gather(torch.tensor([len(data)])))
    if not longest:
        return [None] * dist.get_world_size()
    padded = bytearray((data or b"null").ljust(max(longest, len(b"null"))))
    parts = _all_gather(torch.frombuffer(padded, dtype=torch.uint8))
    return [json.loads(bytes(part.tolist())) for part in parts]


def on_any_rank(condition: bool) -> bool:
    return any(map(bool, _all_gather(torch.tensor([int(condition)]))))


def from_rank_zero(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor with the value that `tensor` has on rank 0."""
    if tensor.is_sparse:
        return from_rank_zero(tensor.to_dense()).to_sparse(tensor.sparse_dim())
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=_device()).copy_(tensor.detach())
    if copy.numel():
        # As bytes, since no backend knows every dtype.
        dist.broadcast(copy.view(-1).view(torch.uint8), src=0)
    return torch.empty_like(tensor).copy_(copy)
