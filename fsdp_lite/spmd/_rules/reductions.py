"""Reductions, and ops that work along one dim."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._notation import Rule, Shards, SizeRule
from .._registry import register_rule
from .terms import LINEAR, ops, term, wrapped

aten = torch.ops.aten
Dims = Sequence[int] | int | None


def _reduced(x: Tensor, dims: Dims) -> set[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return wrapped(x.ndim, listed) if x.ndim else set()


def _result(x: Tensor, dims: Dims, keepdim: bool) -> str:
    reduced = _reduced(x, dims)
    return term(x.ndim, whole=reduced) if keepdim else term(x.ndim, drop=reduced)


@register_rule(*ops("sum"))
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> Rule:
    return Rule(f"{term(x.ndim)}->{_result(x, dims, keepdim)}", LINEAR)


@register_rule(*ops("mean"))
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> Rule:
    count = math.prod(x.shape[dim] for dim in _reduced(x, dims))
    return SizeRule(total(x, dims, keepdim).equation, LINEAR, partial(_local_mean, count))


def _local_mean(
    count: int, shards: Shards, x: Tensor, dims: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    held = math.prod(x.shape[dim] for dim in _reduced(x, dims))
    if count and not held:
        return aten.sum.dim_IntList(x, dims, keepdim, **kwargs)  # zeros, where a mean is NaN
    # Weighting a mean cannot overflow in half precision, as dividing a sum could.
    local = aten.mean.dim(x, dims, keepdim, **kwargs)
    return local if held == count else local * (held / count)


@register_rule(*ops("amax amin argmax argmin logsumexp"), aten.prod.dim_int)
def unsplit_reduction(x: Tensor, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> str:
    return f"{term(x.ndim, whole=_reduced(x, dims))}->{_result(x, dims, keepdim)}"


@register_rule(aten.max.dim, aten.min.dim)
def extreme(x: Tensor, dim: int, keepdim: bool) -> str:
    return f"{unsplit_reduction(x, dim, keepdim)},{_result(x, dim, keepdim)}"


@register_rule(*ops("linalg_vector_norm"))
def norm(x: Tensor, order: float, dims: Dims, keepdim: bool, **kwargs: Any) -> str:
    return unsplit_reduction(x, dims, keepdim)


@register_rule(*ops("_log_softmax _safe_softmax _softmax"))
def softmax(x: Tensor, dim: int, *args: Any) -> str:
    dims = term(x.ndim, whole=[dim])
    return f"{dims}->{dims}"


@register_rule(*ops("_log_softmax_backward_data _softmax_backward_data"))
def softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Rule:
    dims = term(output.ndim, whole=[dim])
    return Rule(f"{dims},{dims}->{dims}", LINEAR)
