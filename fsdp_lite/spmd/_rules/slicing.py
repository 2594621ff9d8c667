"""Ops that join tensors along a dim or take them apart. That dim stays whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._notation import Rule, Shards, SizeRule
from .._registry import register_rule
from .terms import LINEAR, ops, term

aten = torch.ops.aten


def _times(dims: str, count: int) -> str:
    return ",".join([dims] * count)


@register_rule(*ops("stack"))
def stack(tensors: Sequence[Tensor], dim: int) -> Rule:
    ndim, count = tensors[0].ndim + 1, len(tensors)
    equation = f"{_times(term(ndim, drop=[dim]), count)}->{term(ndim, whole=[dim])}"
    return Rule(equation, [range(count)])


@register_rule(*ops("cat"))
def cat(tensors: Sequence[Tensor], dim: int) -> Rule:
    ndim = max(tensor.ndim for tensor in tensors)
    dims = term(ndim, whole=[dim])
    # cat lets an empty 1-D tensor go with any others.
    terms = [dims if tensor.ndim == ndim else "_" for tensor in tensors]
    return Rule(f"{','.join(terms)}->{dims}", [range(len(tensors))])


@register_rule(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def split(x: Tensor, sizes: Any, dim: int) -> Rule:
    dims = term(x.ndim, whole=[dim])
    return Rule(f"{dims}->{_times(dims, len(x.split(sizes, dim)))}", LINEAR)


@register_rule(aten.unbind.int)
def unbind(x: Tensor, dim: int) -> Rule:
    pieces = _times(term(x.ndim, drop=[dim]), x.shape[dim])
    return Rule(f"{term(x.ndim, whole=[dim])}->{pieces}", LINEAR)


@register_rule(aten.select.int)
def select(x: Tensor, dim: int, index: int) -> Rule:
    return Rule(f"{term(x.ndim, whole=[dim])}->{term(x.ndim, drop=[dim])}", LINEAR)


@register_rule(*ops("select_backward"))
def select_backward(grad: Tensor, size: Sequence[int], dim: int, index: int) -> Rule:
    equation = f"{term(len(size), drop=[dim])}->{term(len(size), whole=[dim])}"
    return SizeRule(equation, LINEAR, _select_backward)


def _select_backward(shards: Shards, grad: Tensor, size: Sequence[int], *args: Any) -> Any:
    return aten.select_backward(grad, shards.outputs[0].sizes, *args)


@register_rule(*ops("select_scatter"))
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Rule:
    dims = term(x.ndim, whole=[dim])
    return Rule(f"{dims},{term(x.ndim, drop=[dim])}->{dims}", [(0, 1)])


def _sliced(size: Sequence[int], dim: int, start: Any, stop: Any, step: int) -> list[int]:
    """The dims that a slice cuts: none for `x[:]`, which some releases of torch trace."""
    return [] if len(range(size[dim])[start:stop:step]) == size[dim] else [dim]


@register_rule(aten.slice.Tensor)
def slice_(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> Rule:
    cut = _sliced(x.shape, dim, start, stop, step)
    dims = term(x.ndim, whole=cut)
    return SizeRule(f"{dims}->{dims}", LINEAR, None if cut else _unchanged)


@register_rule(*ops("slice_backward"))
def slice_backward(grad: Tensor, size: Sequence[int], dim: int, *bounds: Any) -> Rule:
    cut = _sliced(size, dim, *bounds)
    dims = term(len(size), whole=cut)
    return SizeRule(f"{dims}->{dims}", LINEAR, _slice_backward if cut else _unchanged)


def _slice_backward(shards: Shards, grad: Tensor, size: Sequence[int], *args: Any) -> Any:
    return aten.slice_backward(grad, shards.outputs[0].sizes, *args)


def _unchanged(shards: Shards, x: Tensor, *args: Any) -> Tensor:
    return x


@register_rule(*ops("slice_scatter"))
def slice_scatter(x: Tensor, source: Tensor, dim: int, *bounds: Any) -> Rule:
    dims = term(x.ndim, whole=[dim])
    return Rule(f"{dims},{dims}->{dims}", [(0, 1)])


def _aligned(dim: int, *tensors: Tensor) -> str | None:
    """Index tensors may be smaller than the data: only dims of one size can be split."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        return None
    ndim = tensors[0].ndim
    uneven = [d for d in range(ndim) if len({tensor.shape[d] for tensor in tensors}) > 1]
    dims = term(ndim, whole=[dim, *uneven])
    return f"{_times(dims, len(tensors))}->{dims}"


@register_rule(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> str | None:
    return _aligned(dim, x, index)


@register_rule(aten.scatter.src, aten.scatter_add.default)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> str | None:
    return _aligned(dim, x, index, source)
