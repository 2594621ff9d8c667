"""Operators on 16-bit floats that run in float32, and round once, as CUDA's kernels do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..calls import OperatorCall

HALVES = (torch.float16, torch.bfloat16)
# Most CPUs take up to 30 times as long for these in 16 bits.
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# Only CUDA has these in 16 bits, by the dtypes in torch's common_methods_invocations.py.
_NOT_ON_THE_CPU = (
    *("avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("multi_margin_loss", "multilabel_margin_loss", "trace"),
)
# On CUDA, the statistics that these return after their output are float32.
_NORMS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit")


def kernel_for(call: OperatorCall) -> Callable[..., Any] | None:
    """Our kernel, if the call is one of those above, and its floats are all of one 16-bit dtype."""
    name = call.name.removesuffix("_backward").removesuffix("_forward")
    if call.namespace != "aten" or name not in (*PRODUCTS, *_NOT_ON_THE_CPU, *_NORMS):
        return None
    dtypes = set()
    for argument, tensor in call.tensors():
        if argument.is_out or tensor.layout != torch.strided or tensor.is_nested:
            return None
        is_statistic = argument.name in ("mean", "rstd", "save_mean", "save_invstd")
        if tensor.is_floating_point() and not is_statistic:
            dtypes.add(tensor.dtype)
    if len(dtypes) != 1 or not dtypes <= set(HALVES):
        return None
    return functools.partial(_in_float32, call, dtypes.pop())


def _in_float32(call: OperatorCall, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    wide = [_cast(dtype, torch.float32, each) for each in args]
    results = call.operator(*wide, **kwargs)
    for name, given, used in zip(call.arguments, args, wide, strict=False):
        if name.startswith("running_") and given is not used and call.name in _NORMS:
            given.copy_(used)
    if call.name in _NORMS:
        return results[0].to(dtype), *results[1:]
    return tree_map_only(Tensor, functools.partial(_cast, torch.float32, dtype), results)


def _cast(old: torch.dtype, new: torch.dtype, value: Any) -> Any:
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value
