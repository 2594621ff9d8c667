"""Kernels that CUDA has and the CPU lacks, in terms of operators that the CPU has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import unsupported
from ..calls import OperatorCall
from . import attention, batch_norm, halves, rnn_cells


def _product_in(operator: Any) -> Callable[..., Tensor]:
    """A matrix product with an `out_dtype`."""

    def multiply(*args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
        *tensors, dtype = args
        result = operator(*(tensor.to(dtype) for tensor in tensors), **factors)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return multiply


def _softmax_to_float(operator: Any) -> Callable[..., Tensor]:
    return lambda tensor, dim, half_to_float: operator(tensor.float(), dim, False)


def _softmax_backward_to_half(operator: Any) -> Callable[..., Tensor]:
    return lambda grad, output, dim, dtype: operator(grad, output, dim, grad.dtype).to(dtype)


def _histogram_of_integers(tensor: Tensor, *bins_and_range: Any) -> Tensor:
    return torch.histc(tensor.double(), *bins_and_range).to(tensor.dtype)


def _forget_storage(tensor: Tensor) -> Tensor:
    return tensor.set_(torch.UntypedStorage(0, device=tensor.device), 0, [0], [1])


def _fill(tensor: Tensor, value: Tensor) -> Tensor:
    """The value may be on any device: fill_() in ATen/native/Fill.cpp."""
    __tracebackhide__ = True
    if value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} "
            "dimensions."
        )
    if value.device != tensor.device:
        return tensor.fill_(value.item())
    return tensor.copy_(value.clone())


def _zeros(size: list[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


# These are given the GPU's tensors.
ON_GPU: dict[str, Callable[..., Any]] = {
    "aten::_fused_sdp_choice": attention.choose,
    "aten::_efficientzerotensor": _zeros,
    "aten::fill_.Tensor": _fill,
    "aten::_lazy_clone": torch.clone,
    "aten::set_": _forget_storage,
    "aten::_use_cudnn_ctc_loss": lambda *args: False,
    "aten::_use_cudnn_ctc_loss.Tensor": lambda *args: False,
    "aten::_use_miopen_ctc_loss": lambda *args: False,
    "aten::_use_miopen_ctc_loss.Tensor": lambda *args: False,
}

# These are given CPU aliases, so their scratch memory is not counted.
_ON_HOST: dict[str, Callable[..., Any]] = {
    **attention.KERNELS,
    **batch_norm.KERNELS,
    **rnn_cells.KERNELS,
    **{
        f"aten::{name}.{overload}": _product_in(getattr(torch, name))
        for name in halves.PRODUCTS
        for overload in ("dtype", "dtype_out")
    },
}


def on_host(call: OperatorCall) -> Callable[..., Any] | None:
    """Our kernel for a call, if the CPU has none for the operator or for its dtypes."""
    __tracebackhide__ = True
    name = call.operator.name()
    if name in ("aten::_softmax", "aten::_log_softmax") and call["half_to_float"]:
        return _softmax_to_float(call.operator)
    if name in ("aten::_softmax_backward_data", "aten::_log_softmax_backward_data"):
        narrows = call["input_dtype"] != call["grad_output"].dtype
        return _softmax_backward_to_half(call.operator) if narrows else None
    if name == "aten::histc" and not call.first.is_floating_point():
        return _histogram_of_integers
    if name.startswith("aten::_fft_") and call.first.dtype in (torch.float16, torch.complex32):
        unsupported.skip("a Fourier transform in half precision")
    return _ON_HOST.get(name) or halves.kernel_for(call)
