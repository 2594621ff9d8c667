"""Ops that rearrange a tensor's dims."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._notation import ReshapeRule, Rule, Shards, SizeRule
from .._registry import register_rule
from .terms import LINEAR, ops, term

aten = torch.ops.aten


@register_rule(*ops("permute"))
def permute(x: Tensor, order: Sequence[int]) -> Rule:
    dims = term(x.ndim)
    return Rule(f"{dims}->{''.join(dims[dim] for dim in order)}", LINEAR)


@register_rule(aten.transpose.int)
def transpose(x: Tensor, first: int, second: int) -> Rule:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


@register_rule(*ops("t"))
def t(x: Tensor) -> Rule:
    return transpose(x, 0, -1)


@register_rule(aten.view.default, aten._unsafe_view.default)
def view(x: Tensor, size: Sequence[int]) -> Rule:
    return ReshapeRule("...->...", LINEAR, _reshape)


def _reshape(shards: Shards, x: Tensor, *args: Any) -> Tensor:
    # Not a view: the local tensor's strides need not be the traced ones.
    return x.reshape(shards.outputs[0].sizes)


@register_rule(*ops("squeeze"))
def squeeze(x: Tensor, dims: Sequence[int] | int | None = None) -> Rule:
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    gone = [dim for dim in listed if x.ndim and x.shape[dim] == 1]
    return SizeRule(f"{term(x.ndim, whole=gone)}->{term(x.ndim, drop=gone)}", LINEAR, _reshape)


@register_rule(*ops("unsqueeze"))
def unsqueeze(x: Tensor, dim: int) -> Rule:
    return Rule(f"{term(x.ndim + 1, drop=[dim])}->{term(x.ndim + 1, whole=[dim])}", LINEAR)


@register_rule(*ops("expand"))
def expand(x: Tensor, size: Sequence[int], **kwargs: Any) -> Rule:
    return SizeRule("...->...", LINEAR, _expand)


def _expand(shards: Shards, x: Tensor, size: Sequence[int], **kwargs: Any) -> Tensor:
    return x.expand(shards.outputs[0].sizes)


@register_rule(*ops("tril triu"))
def triangle(x: Tensor, diagonal: int) -> Rule:
    return Rule("...__->...__", LINEAR)


@register_rule(aten.view.dtype)
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Rule:
    dims = term(x.ndim, whole=[-1])
    return SizeRule(f"{dims}->{dims}", local=_view_as_dtype)


def _view_as_dtype(shards: Shards, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten().clone().view(dtype).view(shards.outputs[0].sizes)


@register_rule(*ops("view_as_complex"))
def view_as_complex(x: Tensor) -> Rule:
    return SizeRule("..._->...", local=_view_as_complex)


def _view_as_complex(shards: Shards, x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1])


@register_rule(*ops("view_as_real"))
def view_as_real(x: Tensor) -> Rule:
    return SizeRule("...->..._", local=_view_as_real)


def _view_as_real(shards: Shards, x: Tensor) -> Tensor:
    # A move does a pending conjugation, so the one that undid it in the trace may be pending now.
    return torch.view_as_real(x.resolve_conj())


@register_rule(*ops("as_strided"))
def as_strided(x: Tensor, size: Sequence[int], *args: Any) -> Rule:
    local = partial(_with_traced_strides, torch.as_strided, _strides(x))
    return Rule(f"{'_' * x.ndim}->{'_' * len(size)}", local=local)


@register_rule(*ops("as_strided_scatter"))
def as_strided_scatter(x: Tensor, source: Tensor, *args: Any) -> Rule:
    local = partial(_with_traced_strides, torch.as_strided_scatter, _strides(x))
    return Rule(f"{'_' * x.ndim},{'_' * source.ndim}->{'_' * x.ndim}", local=local)


def _strides(x: Tensor) -> tuple[int, ...]:
    if x.untyped_storage().nbytes() != x.numel() * x.element_size():
        raise ValueError(
            "as_strided on a slice or an expanded tensor reads memory that a resharded copy "
            "lacks: clone() the tensor first"
        )
    return x.stride()


def _with_traced_strides(
    function: Any, strides: tuple[int, ...], shards: Shards, x: Tensor, *args: Any
) -> Any:
    return function(x.new_empty_strided(x.shape, strides).copy_(x), *args)
