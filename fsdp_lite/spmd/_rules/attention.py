"""Fused attention.

The trace runs on the CPU and so names the CPU's kernel. On another device, torch's own choice of
kernel stands in for it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._graph import FUSED_ATTENTION, substitute
from .._notation import Rule, Shards, SizeRule
from .._registry import register_rule
from .terms import LINEAR

_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _terms(key: Tensor, is_causal: bool, mask: Tensor | None) -> tuple[str, str, str]:
    """The terms of a query without its features, of a key, and of the mask after a comma."""
    queries = "bh_" if is_causal else "bhq"  # the kernel counts positions from its first query
    keys = "b___" if key.shape[1] == 1 else "bh__"  # a lone head serves every rank's queries
    return queries, keys, "" if mask is None else "," + f"{queries}_"[-mask.ndim :]


@register_rule(FUSED_ATTENTION)
def attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, **kwargs: Any
) -> Rule:
    q, k, mask = _terms(key, is_causal, kwargs.get("attn_mask"))
    return SizeRule(f"{q}_,{k},{k}{mask}->{q}_,{q}", local=_forward)


@register_rule(_BACKWARD)
def attention_backward(grad: Tensor, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Rule:
    q, k, mask = _terms(key, args[-1], kwargs.get("attn_mask"))
    return SizeRule(f"{q}_,{q}_,{k},{k},{q}_,{q}{mask}->{q}_,{k},{k}", LINEAR, _backward)


def _forward(shards: Shards, *args: Any, **kwargs: Any) -> Any:
    query, key, value, dropout, is_causal = args
    if query.is_cpu:
        return FUSED_ATTENTION(*map(_dense_rows, args[:3]), dropout, is_causal, **kwargs)
    # The second result is only for the CPU's backward.
    unused = query.new_full((), torch.nan, dtype=torch.promote_types(query.dtype, torch.float32))
    return attend(query, key, value, is_causal, **kwargs), unused.expand(query.shape[:-1])


def _backward(shards: Shards, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    query, key, value, _, logsumexp, dropout, is_causal = args
    if not query.numel():
        return [torch.zeros_like(tensor) for tensor in (query, key, value)]
    if query.is_cpu:
        tensors = map(_dense_rows, (grad, *args[:4]))
        return _BACKWARD(*tensors, logsumexp, dropout, is_causal, **kwargs)
    return attend_backward(grad, query, key, value, is_causal, **kwargs)


def _dense_rows(tensor: Tensor) -> Tensor:
    """The kernel takes it on trust, and a local tensor's strides need not be the traced ones."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """What the CPU's kernel computes, on any device."""
    if is_causal and attn_mask is not None:  # not every kernel takes both
        future = attn_mask.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(1)
        attn_mask, is_causal = attn_mask + future, False
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def attend_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, **kwargs: Any
) -> tuple[Tensor, ...]:
    """The gradients of `attend`. It runs again, as only autograd knows what its kernel saves."""

    with torch.inference_mode(False), torch.enable_grad():
        # Autograd refuses tensors that were made in inference mode, but not their copies.
        q, k, v = (tensor.detach().clone().requires_grad_() for tensor in (query, key, value))
        options = substitute(Tensor, Tensor.clone, kwargs)
        return torch.autograd.grad(attend(q, k, v, is_causal, **options), (q, k, v), grad)
