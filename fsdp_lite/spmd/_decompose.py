"""Ops that are traced as simpler ones, whose rules then cover them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)  # a loss's `reduction`


def _like(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": options.get("dtype") or x.dtype, "device": options.get("device") or x.device}


def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    squares = (x - target).pow(2)
    return (
        squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()
    )


def _mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (grad * (2 / max(x.numel(), 1) if reduction == _MEAN else 2))


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int) -> Any:
    if reduction != _MEAN:
        return NotImplemented
    # The divisor depends on every rank's targets.
    total, total_weight = aten.nll_loss_forward(x, target, weight, _SUM, ignore)
    return total / total_weight, total_weight


DECOMPOSITIONS: dict[Any, Any] = {
    aten.mse_loss.default: _mse_loss,
    aten.mse_loss_backward.default: _mse_loss_backward,
    aten.nll_loss_forward.default: _nll_loss,
    # These do not read their input, so it must not be gathered for them.
    aten.new_empty.default: lambda x, size, **kw: torch.empty(size, **_like(x, kw)),
    aten.new_zeros.default: lambda x, size, **kw: torch.zeros(size, **_like(x, kw)),
    aten.new_ones.default: lambda x, size, **kw: torch.ones(size, **_like(x, kw)),
    aten.new_full.default: lambda x, size, value, **kw: torch.full(size, value, **_like(x, kw)),
    aten.new_empty_strided.default: lambda x, size, stride, **kw: torch.empty_strided(
        size, stride, **_like(x, kw)
    ),
}
