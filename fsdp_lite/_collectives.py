"""All-gather and reduce-scatter, by the algorithm that is fastest on the group's backend.

Each function starts the exchange and returns at once. Leave its tensors alone until `wait()`.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None  # None is the default group

_LARGE = 1 << 20  # bytes from which a copy costs more than a few more messages


class Pending:
    """An exchange under way."""

    def __init__(self, works: Sequence[Any], result: Callable[[], torch.Tensor]) -> None:
        self._works = works
        self._result = result

    def wait(self) -> torch.Tensor:
        """Returns the result. On CUDA it is the current stream that waits, not the host."""
        if self._works:
            for work in self._works:
                work.wait()
            result = self._result()
            self._works, self._result = (), lambda: result
        return self._result()

    def is_done(self) -> bool:
        return all(work.is_completed() for work in self._works)


def all_gather(shard: torch.Tensor, group: Group = None) -> Pending:
    """Stacks the members' shards, which have one shape, into `(group size, *shard.shape)`."""
    size = _size(group)
    whole = shard.new_empty((size, *shard.shape))
    works = []
    if size == 1 or not shard.numel():
        whole.copy_(shard.detach())
    elif size == 2 and whole.nbytes < _LARGE and _is_gloo(group, shard.device):
        own = _rank(group)
        works.append(_swap(shard.detach(), whole[1 - own], group))
        whole[own].copy_(shard.detach())
    elif whole.nbytes >= _LARGE and _is_gloo(group, shard.device):
        # gloo's own all-gather goes through a second buffer.
        whole[_rank(group)].copy_(shard.detach())
        for row, source in zip(_wire(whole).view(size, -1), _members(group), strict=True):
            works.append(dist.broadcast(row, source, group, async_op=True))
    else:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        works.append(gather(_wire(whole), _wire(shard.detach()), group, async_op=True))
    return Pending(works, lambda: whole)


def reduce_scatter(whole: torch.Tensor, group: Group = None, *, overwrite: bool = False) -> Pending:
    """Sums `whole`, of shape `(group size, ...)`, over the members; member i gets row i.

    With `overwrite`, which every member must give alike, `whole` may serve as scratch space.
    """
    size = _size(group)
    if whole.shape[:1] != (size,):
        raise ValueError(f"expected one row for each of {size} ranks, not {tuple(whole.shape)}")
    whole = whole.detach()
    if size == 1 or not whole.numel():
        shard = whole[0].clone()
        return Pending((), lambda: shard)
    if _is_gloo(group, whole.device):
        # gloo's own reduce-scatter is an all-reduce of a copy.
        if overwrite and whole.nbytes >= _LARGE:
            return _sum_in_place(whole.contiguous(), group)
        return _swap_and_add(whole, group) if size == 2 else _exchange_and_sum(whole, group)
    shard = whole.new_empty(whole.shape[1:])
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    work = scatter(_wire(shard), _wire(whole), group=group, async_op=True)
    return Pending([work], lambda: shard)


def all_reduce(tensor: torch.Tensor, group: Group = None, op: Any = dist.ReduceOp.SUM) -> Pending:
    """Sums a contiguous tensor over the members, in place."""
    if _size(group) == 1 or not tensor.numel():
        return Pending((), lambda: tensor)
    return Pending([dist.all_reduce(tensor, op, group, async_op=True)], lambda: tensor)


def broadcast(tensor: torch.Tensor, source: int, group: Group = None) -> Pending:
    """Overwrites a contiguous tensor with that of the member whose index is `source`."""
    if not tensor.numel():
        return Pending((), lambda: tensor)
    raw = tensor.view(-1).view(torch.uint8)  # no backend takes every dtype
    work = dist.broadcast(raw, _members(group)[source], group, async_op=True)
    return Pending([work], lambda: tensor)


def all_gather_objects(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Waits for every member's value. torch's `all_gather_object` would need numpy."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = torch.device("cpu" if "cpu" in kinds else kinds[0])

    def gathered(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor, device=device) for _ in range(group.size())]
        dist.all_gather(parts, tensor.to(device), group)
        return parts

    message = pickle.dumps(value)
    longest = max(int(length) for length in gathered(torch.tensor([len(message)])))
    buffer = bytearray(message.ljust(longest))  # pickle ignores what follows its last opcode
    view = torch.frombuffer(buffer, dtype=torch.uint8)
    values = []
    for part in gathered(view):
        view.copy_(part)
        values.append(pickle.loads(buffer))
    return values


def _sum_in_place(whole: torch.Tensor, group: Group) -> Pending:
    """Sends more than an exchange of rows, but needs no buffer to receive them in."""
    work = dist.all_reduce(_wire(whole), group=group, async_op=True)
    return Pending([work], lambda: whole[_rank(group)].clone())


def _exchange_and_sum(whole: torch.Tensor, group: Group) -> Pending:
    rows = whole.new_empty(whole.shape)
    work = dist.all_to_all_single(_wire(rows), _wire(whole), group=group, async_op=True)
    return Pending([work], lambda: rows.sum(0, dtype=rows.dtype))


def _swap_and_add(whole: torch.Tensor, group: Group) -> Pending:
    """With two members, the rows to send are contiguous without one's own, which needs no copy."""
    own = _rank(group)
    shard = whole.new_empty(whole.shape[1:])
    return Pending([_swap(whole[1 - own], shard, group)], lambda: shard.add_(whole[own]))


def _swap(sent: torch.Tensor, received: torch.Tensor, group: Group) -> Any:
    """One message each way between the two members."""
    sent = _wire(sent)
    sizes = [sent.numel()] * 2
    sizes[_rank(group)] = 0
    return dist.all_to_all_single(_wire(received), sent, sizes, sizes, group, async_op=True)


def _wire(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as one run of real numbers; a view of it, if it is contiguous."""
    flat = tensor.ravel()
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _size(group: Group) -> int:
    return dist.get_world_size() if group is None else group.size()


def _rank(group: Group) -> int:
    return dist.get_rank() if group is None else group.rank()


def _members(group: Group) -> list[int]:
    if group is None:
        return list(range(dist.get_world_size()))
    return dist.get_process_group_ranks(group)


def _is_gloo(group: Group, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)
