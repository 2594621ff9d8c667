"""Reduces a sharded tensor to one number, by an exchange of one number from each rank."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from . import fsdp_tensor as types
from . import order

Reduce = Callable[..., torch.Tensor]  # takes a tensor and `dim`

aten = torch.ops.aten

# Each gives the result of the whole when it is applied to the results of the parts.
_REDUCERS: dict[object, Reduce] = {
    aten.sum: torch.sum,
    aten.mean: torch.sum,
    aten.max: torch.amax,
    aten.amax: torch.amax,
    aten.min: torch.amin,
    aten.amin: torch.amin,
    aten.any: torch.any,
    aten.all: torch.all,
    aten.linalg_vector_norm: torch.linalg.vector_norm,
    aten._foreach_norm: torch.linalg.vector_norm,
}


def try_on_shards(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The operator's result, or None if it is no reduction that the shards can give."""
    packet = func.overloadpacket
    if packet not in _REDUCERS:
        return None
    names = (argument.name for argument in func._schema.arguments)
    options = dict(zip(names, args, strict=False), **kwargs)
    is_batched = packet is aten._foreach_norm
    tensors = options.pop("self") if is_batched else [options.pop("self")]
    reduce, order_of_norm = _REDUCERS[packet], options.pop("ord", 2)
    if reduce is torch.linalg.vector_norm:
        reduce = functools.partial(reduce, ord=order_of_norm)
    dtype = options.pop("dtype", None)
    is_total = options.pop("dim", None) in (None, []) and func._overloadname != "dims"
    if options or not is_total or order_of_norm == 0:
        return None
    sharded = [tensor for tensor in tensors if isinstance(tensor, types.FSDPTensor)]
    if not all(_can_reduce(tensor, packet, dtype) for tensor in sharded):
        return None

    results: list[torch.Tensor | None] = [None] * len(tensors)
    by_group = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, types.FSDPTensor):
            by_group[tensor._run.cut.live_groups().shard, tensor.dtype, tensor.device].append(index)
        else:
            results[index] = reduce(tensor, dtype=dtype)
    for indices in by_group.values():
        runs = [tensors[index]._run for index in indices]
        for run in runs:
            run.note_use()
        narrow = dtype or runs[0].shard.dtype
        parts = torch.stack([_part(reduce, run.shard, narrow) for run in runs])
        what = runs[0].cut.name, len(runs) - 1
        step = order.tensor_step(func._opname, *what, routine=is_batched)
        rows = runs[0].cut.stack(parts, step)
        for index, run, column in zip(indices, runs, rows.unbind(1), strict=True):
            total = reduce(column[run.cut.edges.holders], dim=0)
            if packet is aten.mean:
                total = total / run.cut.edges.numel
            results[index] = total.to(narrow) if total.is_floating_point() else total
    return results if is_batched else results[0]


def _can_reduce(tensor: types.FSDPTensor, packet: object, dtype: torch.dtype | None) -> bool:
    """Whatever torch might refuse, or give a dtype of its own, is left to torch."""
    if not (tensor._is_whole_run and tensor.numel()):
        return False
    if tensor.is_floating_point():
        return dtype in (None, tensor.dtype, torch.float64) or (
            dtype is torch.float32 and tensor.element_size() < 4
        )
    return tensor.dtype is torch.bool and dtype is None and packet in (aten.sum, aten.any, aten.all)


def _part(reduce: Reduce, shard: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In at least float32, as torch's own kernels accumulate. An empty shard's is not used."""
    if not shard.numel():
        shard = shard.new_zeros(1)
    if shard.is_floating_point():
        shard = shard.to(torch.promote_types(dtype, torch.float32))
    return reduce(shard, dim=0)
