"""Layer norm, embedding and the negative log likelihood."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._notation import Rule, Shards
from .._registry import register_rule
from .terms import LINEAR, ops

aten = torch.ops.aten


def _given(*pairs: tuple[Tensor | None, str]) -> str:
    return ",".join(dims for tensor, dims in pairs if tensor is not None)


@register_rule(*ops("native_layer_norm"))
def layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> str:
    features = "_" * len(shape)
    rows = f"...{features}"
    return f"{_given((x, rows), (weight, features), (bias, features))}->{rows},{rows},{rows}"


@register_rule(*ops("native_layer_norm_backward"))
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    bias: Any,
    wanted: Sequence[bool],
) -> Rule:
    features = "_" * len(shape)
    rows = f"...{features}"
    inputs = f"{rows},{rows},{rows},{_given((rstd, rows), (weight, features), (bias, features))}"
    return Rule(f"{inputs}->{rows},{features},{features}", LINEAR)


@register_rule(*ops("embedding"))
def embedding(weight: Tensor, indices: Tensor, *args: Any) -> Rule:
    # With the rows split, each rank looks up those it has, and the result is the sum.
    return Rule("vd,...->...d", LINEAR, partial(_embedding, len(weight)))


def _embedding(rows: int, shards: Shards, weight: Tensor, indices: Tensor, *args: Any) -> Any:
    if len(weight) == rows:
        return aten.embedding(weight, indices)
    if not len(weight):
        return weight.new_zeros(shards.outputs[0].sizes)
    local = indices - shards.inputs[0].offsets[0]
    # An index that no rank has is left out of range, so that it raises as in one process.
    elsewhere = ((local < 0) | (local >= len(weight))) & (indices >= 0) & (indices < rows)
    found = aten.embedding(weight, local.masked_fill(elsewhere, 0))
    return found.masked_fill_(elsewhere.unsqueeze(-1), 0)


@register_rule(*ops("embedding_dense_backward"))
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Rule:
    # Frequencies are counted over all the indices.
    batch = "_" * indices.ndim if by_frequency else "..."
    return Rule(f"{batch}d,{batch}->vd", LINEAR, _embedding_backward)


def _embedding_backward(
    shards: Shards, grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    box = shards.outputs[0]
    if not indices.numel():
        return grad.new_zeros(box.sizes)
    first, held = box.offsets[0], box.sizes[0]
    if held == rows:
        return aten.embedding_dense_backward(grad, indices, rows, padding, by_frequency)
    # Other ranks' rows go to one extra row, which is skipped as padding.
    local = indices - first
    local = local.masked_fill((local < 0) | (local >= held) | (indices == padding), held)
    return aten.embedding_dense_backward(grad, local, held + 1, held, by_frequency)[:held]


@register_rule(*ops("nll_loss_forward"))
def nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int) -> str | None:
    # A mean never gets here: it is traced as a sum and a division.
    inputs = _given((x, "n_"), (target, "n"), (weight, "_"))
    return f"{inputs}->{'' if reduction else 'n'}," if x.ndim == 2 else None


@register_rule(*ops("nll_loss_backward"))
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int, total: Tensor
) -> str | None:
    inputs = _given((grad, "n" * grad.ndim), (x, "n_"), (target, "n"), (weight, "_"), (total, ""))
    return f"{inputs}->n_" if x.ndim == 2 else None
