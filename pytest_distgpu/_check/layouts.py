"""What gloo and NCCL make of tensors that are not contiguous.

For some collectives gloo sends a tensor's memory as it lies, and never looks at its strides. A
tensor is *dense* if its elements fill one run of memory, and its *order* is that of its dimensions
in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import regions

_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_CONTIGUOUS = "contiguous"

# The arguments for which ProcessGroupNCCL calls check_gpu_single_tensor().
_CHECKED_BY_NCCL = {
    **dict.fromkeys((*_IN_PLACE, "reduce_scatter"), (0,)),
    **dict.fromkeys(("all_gather_into_tensor", "reduce_scatter_tensor"), (0, 1)),
    **dict.fromkeys(("all_to_all", "all_to_all_single"), (0, 1)),
    "all_gather": (1,),
}

Tensors = Sequence[Any]


def _is_dense(tensor: Any) -> bool:
    covered = regions.region(0, tensor.shape, tensor.stride(), 1)
    return not covered.repeats and covered.run == tensor.numel()


def _order(tensor: Any) -> str:
    """Dimensions of size 1 are left out, since ranks may differ in those."""
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
    # A copy of an expanded tensor is contiguous.
    if order == sorted(order) or not tensor.numel() or 0 in strides:
        return _CONTIGUOUS
    return f"dimensions in the order {order}"


def _describe(tensor: Any) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"


def orders(op: str, first: Tensors, second: Tensors, index: int, size: int) -> tuple[str, ...]:
    """On gloo, the orders that members must agree on. This rank is member `index` of `size`.

    `first` and `second` are the tensors of the operator's first two arguments.
    """
    if op in _IN_PLACE:
        return tuple(map(_order, first))
    if op == "reduce_scatter_tensor":
        return tuple(map(_order, second))
    if op in ("scatter", "reduce_scatter") and len(first) == 1:
        found = list(map(_order, second)) if len(second) == size else [""] * size
        found[index] = _order(first[0])
        return tuple(found)
    return ()


def orders_on_gpu(op: str, first: Tensors) -> tuple[str, ...]:
    """On NCCL, the orders that members, or the two ends of a message, must agree on."""
    return tuple(map(_order, first)) if op in (*_IN_PLACE, "send", "recv") else ()


def garbled(op: str, first: Tensors, second: Tensors, index: int, size: int) -> str:
    """The layout for which gloo gives a wrong result whatever the other ranks do, if any."""
    raw: Tensors = ()
    alike: Tensors = ()  # copied into each other as they lie
    if op in (*_IN_PLACE, "reduce_scatter") and size > 1:
        raw = first
    elif op == "scatter":
        raw, alike = [*first, *second], [*first, *second[index : index + 1]]
    elif op == "all_to_all_single" and second[0].is_contiguous():  # else gloo raises
        raw, alike = first, [*first, *second]
    if gaps := [tensor for tensor in raw if not _is_dense(tensor)]:
        return f"a tensor with {_describe(gaps[0])}"
    if len(set(map(_order, alike))) > 1:
        return f"an output with {_describe(alike[0])} for an input with {_describe(alike[1])}"
    return ""


def refused_by_nccl(op: str, first: Tensors, second: Tensors) -> str:
    """The layout for which NCCL raises, if any."""
    import torch

    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if op == "all_reduce_coalesced":
        bad = [tensor for tensor in first if not _is_dense(tensor)]
    else:
        checked = (t for at in _CHECKED_BY_NCCL.get(op, ()) for t in (first, second)[at])
        bad = [t for t in checked if not any(t.is_contiguous(memory_format=f) for f in formats)]
    return f"a tensor that is not contiguous, with {_describe(bad[0])}" if bad else ""
