"""Follows calls of torch's functions, to take the GPU out of their arguments before C++ sees it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from . import gpus, memory, streams
from .gpus import CPU, CPU_DEVICE, thread
from .operators import is_faking

_Base = torch._C.TensorBase
_parse_to = torch._C._nn._parse_to
_NO_OVERRIDE = torch._C._disabled_torch_function_impl
_FROM_PYTHON = torch.overrides.handle_torch_function.__code__
_FOLLOW_SELF = {_Base.new, _Base.new_tensor}
# These fill a CPU tensor where no mode sees it, or may return their argument.
_FROM_DATA = {
    *_FOLLOW_SELF,
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    *(getattr(torch, f"sparse_{kind}_tensor") for kind in ("coo", "csr", "csc", "bsr", "bsc")),
}
# These make a CPU tensor by default, even if a GPU tensor gives a size or a value.
_FROM_NUMBERS = {*_device_constructors()} - {
    *_FROM_DATA,
    torch.nested.nested_tensor,
    torch.sparse_compressed_tensor,
}
_SPECIAL = {torch.device, _parse_to, *_FOLLOW_SELF, *_device_constructors()}
_BACKWARD = {torch.autograd.backward, torch.autograd.grad}


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`sdpa_kernel()` may have allowed only kernels that the CPU lacks."""
    __tracebackhide__ = True
    allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(allowed or (args[0] if args else kwargs["query"]).is_cuda)
    try:
        return func(*args, **kwargs)
    finally:
        torch.backends.cuda.enable_math_sdp(allowed)


def _ctc_loss(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Its C++ moves the targets and the lengths itself, which here would do nothing."""
    __tracebackhide__ = True
    moved = (each.to(args[0].device) if isinstance(each, torch.Tensor) else each for each in args)
    return func(*moved, **kwargs)


def _pack(func: Any, padded: torch.Tensor, lengths: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if _firm_place(lengths) not in (None, CPU):
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {lengths.dim()}D {lengths.device} Long tensor"
        )
    return func(padded, lengths, *args, **kwargs)


def _unpack(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Its C++ makes the lengths on the CPU, wherever the data is."""
    __tracebackhide__ = True
    padded, lengths = func(*args, **kwargs)
    return padded, lengths.cpu()


def _set_grad(func: Any, tensor: torch.Tensor, grad: Any) -> None:
    __tracebackhide__ = True
    own, given = _firm_place(tensor), _firm_place(grad)
    if own is not None and given is not None and own != given:
        if CPU in (own, given):
            found = f"with device type '{grad.device.type}' to a tensor with device type"
            found += f" '{tensor.device.type}'"
        else:
            found = f"located on device with index '{given}' to a tensor located on device with"
            found += f" index '{own}'"
        raise RuntimeError(
            f"attempting to assign a gradient {found}. "
            "Please ensure that the gradient and the tensor are on the same device"
        )
    func(tensor, grad)


def _firm_place(value: Any) -> int | None:
    """Where a plain tensor is, if that is known."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
        return None
    tag = memory.of(value)
    return CPU if tag is None else tag.place if tag.firm else None


_ADAPTED: dict[Any, Any] = {
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _unpack,
    vars(_Base)["grad"].__set__: _set_grad,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.ctc_loss: _ctc_loss,
}


def as_written(function: Any) -> Any:
    """Marks a function of ours, which needs no help from the mode."""
    function._simulates = True
    return function


class FunctionMode(TorchFunctionMode):
    """Sits at the bottom of each thread's stack of function modes, above only a default device."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        if types and _subclass_answers(types):
            return NotImplemented  # so that this mode is on in the subclass's code
        kwargs = kwargs or {}
        # C++ reports a method such as unflatten() by the Python function that has just called it.
        in_python = type(func) is FunctionType and sys._getframe(1).f_code is _FROM_PYTHON
        if in_python and not hasattr(func, "_simulates"):
            return self._inside(func, types, args, kwargs)
        outer, thread.arguments = thread.arguments, args
        try:
            if func in _ADAPTED:
                return _ADAPTED[func](func, *args, **kwargs)
            if func in _SPECIAL or "device" in kwargs or "pin_memory" in kwargs:
                return _with_device(func, args, kwargs)
            return func(*args, **kwargs)
        finally:
            thread.arguments = outer

    def _inside(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keeps the mode on in a function written in Python, and so in the hooks of backward()."""
        __tracebackhide__ = True
        torch._C._push_on_torch_function_stack(self)
        try:
            if func in _BACKWARD:
                with streams.backward_pass():
                    return torch._C._skip_one_hop_torch_function(func, types, args, kwargs)
            return torch._C._skip_one_hop_torch_function(func, types, args, kwargs)
        finally:
            torch._C._pop_torch_function_stack()


def _subclass_answers(types: Any) -> bool:
    for kind in types:
        if kind is not torch.Tensor and kind.__torch_function__ is not _NO_OVERRIDE:
            return bool(torch._C._is_torch_function_enabled())
    return False


@contextlib.contextmanager
def asking_for(place: int) -> Iterator[None]:
    """Inside, an operator that is given the CPU as its device puts its result at `place`."""
    outer, thread.asked = thread.asked, place
    try:
        yield
    finally:
        thread.asked = outer


def spelled_out(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `to()`, with no integer for a device."""
    if args and hasattr(args[0], "__index__") and not isinstance(args[0], torch.Tensor):
        args = (gpus.as_device(args[0]), *args[1:])
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": gpus.as_device(kwargs["device"])}
    return args, kwargs


def _with_device(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if func is torch.device or func is _parse_to:
        args, kwargs = spelled_out(args, kwargs)
        return func(*args, **kwargs)
    # An operator that another mode passes on has C++'s idea of the device.
    if isinstance(func, FunctionType | torch._ops.OpOverload):
        return func(*args, **kwargs)
    wanted = kwargs.get("device")
    if wanted is None:
        wanted = args[0].device if func in _FOLLOW_SELF else _default_device(func)
    if wanted is not None:
        kwargs = {**kwargs, "device": gpus.as_device(wanted)}
    if is_faking():
        return func(*args, **kwargs)
    if kwargs.get("pin_memory"):
        result = _with_device(func, args, {**kwargs, "pin_memory": False})
        return pinned(result)
    place = None if wanted is None else gpus.place_of(kwargs["device"])
    if place is None:
        with asking_for(CPU) if func in _FROM_NUMBERS else contextlib.nullcontext():
            return func(*args, **kwargs)
    on_cpu = {**kwargs, "device": CPU_DEVICE}
    if func not in _FROM_DATA:
        with asking_for(place):
            return func(*args, **on_cpu)
    requires_grad = on_cpu.pop("requires_grad", False)
    result = func(*args, **on_cpu).to(gpus.device_at(place))
    if func is _Base.new and (tag := memory.of(result)):
        tag.firm = tag.firm or place != CPU  # C++ made it from a size
    return result.requires_grad_() if requires_grad else result


def _default_device(func: Any) -> torch.device | None:
    if func in _device_constructors() and torch._C._len_torch_function_stack():
        bottom = torch._C._get_function_stack_at(0)
        if isinstance(bottom, DeviceContext):
            return bottom.device
    return None


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a new CPU tensor as pinned."""
    __tracebackhide__ = True
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    with torch._C.DisableTorchFunction():
        memory.tag_storage(tensor.untyped_storage(), CPU)
    return tensor
