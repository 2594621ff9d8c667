"""This package's own communication, on any backend, without pickle or numpy.

A function is a collective, over the default group unless it is given another.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"
P = ParamSpec("P")
T = TypeVar("T")


def quiet(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps the function's collectives out of recordings, and of the last calls in a report."""

    @functools.wraps(function)
    def assert_parity_itself(*args: P.args, **kwargs: P.kwargs) -> T:  # see log_format.QUIET
        return function(*args, **kwargs)

    return assert_parity_itself


def members(group: object, caller: str) -> list[int]:
    """Returns the global ranks of the group, which this rank must be in. Not a collective."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{caller} needs an open default process group. Give the test the with_comms "
            "fixture, or call torch.distributed.init_process_group() first."
        )
    if group is None:
        return list(range(dist.get_world_size()))
    if isinstance(group, dist.ProcessGroup):
        return dist.get_process_group_ranks(group)
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"Rank {dist.get_rank()} is not in group. Call {caller} on its members only."
        )
    raise TypeError(
        f"group must be a ProcessGroup or None, not {type(group).__name__}. For a dimension of a "
        "mesh, pass mesh.get_group('dp'). To compare several values, put them in a list."
    )


def _device(group: Group = None) -> torch.device:
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


@quiet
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


@quiet
def keep_maximum(tensor: torch.Tensor) -> None:
    """Replaces each element with the largest that any rank has there."""
    reduced = tensor.to(_device())
    dist.all_reduce(reduced, dist.ReduceOp.MAX)
    tensor.copy_(reduced)


@quiet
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
