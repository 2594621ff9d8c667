"""How tensors lie in memory, for the calls in which a backend sends memory as it lies.

A tensor is *dense* if its elements fill one run of memory, and its *order* is that of its
dimensions in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from . import regions

if TYPE_CHECKING:
    from torch import Tensor

_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_CONTIGUOUS = "contiguous"

Dimension = tuple[int, int]  # a size and a stride


def is_dense(tensor: Tensor) -> bool:
    covered = regions.region(0, tensor.shape, tensor.stride(), 1)
    return not covered.repeats and covered.run == tensor.numel()


def is_contiguous_in_some_format(tensor: Tensor) -> bool:
    import torch

    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=each) for each in formats)


def describe(tensor: Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"


def _order(tensor: Tensor) -> str:
    """Dimensions of size 1 are left out, since ranks may differ in those."""
    strides = [stride for size, stride in _dimensions(tensor) if size > 1]
    order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
    # A copy of an expanded tensor is contiguous.
    if order == sorted(order) or not tensor.numel() or 0 in strides:
        return _CONTIGUOUS
    return f"dimensions in the order {order}"


def _dimensions(tensor: Tensor) -> list[Dimension]:
    return list(zip(tensor.shape, tensor.stride(), strict=True))


def _merged(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """The fewest dimensions that put the same elements at the same addresses."""
    merged: list[Dimension] = []
    for size, stride in dimensions:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def is_made_of(whole: Tensor, part: Tensor) -> bool:
    """Whether `whole` lies as tensors like `part` do when one follows the other with no gap."""
    if not part.numel():
        return True
    repeated = [(whole.numel() // part.numel(), part.numel()), *_dimensions(part)]
    return is_dense(part) and _merged(_dimensions(whole)) == _merged(repeated)


def have_like_rows(one: Tensor, other: Tensor) -> bool:
    """Whether the rows of two tensors, each contiguous in some format, lie in the same order."""
    if not one.numel() or not other.numel() or (one.is_contiguous() and other.is_contiguous()):
        return True
    return _merged(_dimensions(one)[1:]) == _merged(_dimensions(other)[1:])


def orders_on_gloo(
    op: str, first: Sequence[Tensor], second: Sequence[Tensor], index: int, size: int
) -> tuple[str, ...]:
    """The orders that members must agree on. This rank is member `index` of `size`.

    `first` and `second` are the tensors of the operator's first two arguments.
    """
    if op in _IN_PLACE:
        return tuple(map(_order, first))
    if op == "reduce_scatter_tensor":
        return tuple(map(_order, second))
    if op in ("scatter", "reduce_scatter") and len(first) == 1:
        return _orders_by_member(first[0], second, index, size)
    return ()


def orders_on_nccl(
    op: str, first: Sequence[Tensor], second: Sequence[Tensor], index: int, size: int
) -> tuple[str, ...]:
    """The same for NCCL, where the two ends of a message must agree too."""
    if op in (*_IN_PLACE, "all_gather_into_tensor", "reduce_scatter_tensor", "send", "recv"):
        return tuple(map(_order, first))
    if op == "scatter" and len(first) == 1:
        return _orders_by_member(first[0], second, index, size)
    if op == "gather" and len(second) == 1:
        return _orders_by_member(second[0], first, index, size)
    return ()


def _orders_by_member(
    own: Tensor, parts: Sequence[Tensor], index: int, size: int
) -> tuple[str, ...]:
    """For each member, the order of its tensor as far as this rank can tell, or else ""."""
    found = list(map(_order, parts)) if len(parts) == size else [""] * size
    found[index] = _order(own)
    return tuple(found)


def garbled_by_gloo(
    op: str, first: Sequence[Tensor], second: Sequence[Tensor], index: int, size: int
) -> str:
    """The layout for which gloo gives a wrong result whatever the other ranks do, if any."""
    raw: Sequence[Tensor] = ()
    alike: Sequence[Tensor] = ()  # copied into each other as they lie
    if op in (*_IN_PLACE, "reduce_scatter") and size > 1:
        raw = first
    elif op == "scatter":
        raw, alike = [*first, *second], [*first, *second[index : index + 1]]
    elif op == "all_to_all_single" and second[0].is_contiguous():  # else gloo raises
        raw, alike = first, [*first, *second]
    if gaps := [tensor for tensor in raw if not is_dense(tensor)]:
        return f"a tensor with {describe(gaps[0])}"
    if len(set(map(_order, alike))) > 1:
        return f"an output with {describe(alike[0])} for an input with {describe(alike[1])}"
    return ""
