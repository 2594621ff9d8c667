"""The CUDA-only kernels of `SyncBatchNorm`, in terms of operators that the CPU has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    """Statistics are kept in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along(batch: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (batch.dim() - 2))


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(batch), _all_but_channels(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Pools the statistics of all ranks, and updates the running ones."""
    weights = counts.to(means.dtype)[:, None]
    total = weights.sum()
    mean = (means * weights).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * weights).sum(0)
    for running, value in (running_mean, mean), (running_var, squares / (total - 1)):
        if running is not None:
            running.copy_(running * (1 - momentum) + value * momentum)
    return mean, (squares / total + eps).rsqrt()


def _gather_stats(*args: Any) -> tuple[Tensor, Tensor]:
    means, count = args[1], args[-1]
    return _gather_stats_with_counts(*args[:-1], means.new_full([len(means)], count))  # type: ignore[call-arg]


def _normalize(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (batch - _along(batch, mean)) * _along(batch, scale)
    return (result if bias is None else result + _along(batch, bias)).to(batch.dtype)


def _backward_reduce(
    grad: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    dims = _all_but_channels(batch)
    total = _wide(grad).sum(dims)
    centered = (grad * (batch - _along(batch, mean))).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    return total, centered, (centered * invstd).to(dtype), total.to(dtype, copy=True)


def _backward_input(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _along(batch, invstd.square() * centered / count)
    inner = grad - _along(batch, total / count) - (batch - _along(batch, mean)) * slope
    return (inner * _along(batch, invstd if weight is None else invstd * weight)).to(batch.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats": _gather_stats,
    "aten::batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _backward_reduce,
    "aten::batch_norm_backward_elemt": _backward_input,
}
