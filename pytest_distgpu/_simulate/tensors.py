"""The methods of tensors whose answer depends on the device.

C++ sees only CPU tensors, so it would return the same tensor where a GPU makes a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._check.races import HOST
from . import accesses, functions, gpus, memory, streams
from .gpus import CPU, CPU_DEVICE
from .operators import is_faking

_Base: Any = torch._C.TensorBase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_GPU_TYPE = "torch.cuda."


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets subclasses and modes override a method, as they can override torch's."""

    @functools.wraps(function)
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if has_torch_function_unary(tensor):
            return handle_torch_function(method, (tensor,), tensor, *args, **kwargs)
        return function(tensor, *args, **kwargs)

    return functions.as_written(method)  # type: ignore[no-any-return]


def attribute(name: str, on_gpu: Callable[[int], Any]) -> property:
    """A property that has another value on a GPU."""
    plain = getattr(_Base, name).__get__

    def get(tensor: torch.Tensor) -> Any:
        place = memory.place(tensor)
        if type(tensor) in _PLAIN or not torch._C._is_torch_function_enabled():
            if place != CPU:
                return on_gpu(place)
            with torch._C.DisableTorchFunction():
                return plain(tensor)
        answer = plain(tensor)  # the subclass has the first word
        return on_gpu(place) if place != CPU and answer == on_gpu(CPU) else answer

    return property(get)


@_method
def get_device(tensor: torch.Tensor) -> int:
    return tensor.device.index if tensor.is_cuda else CPU


@_method
def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    args, kwargs = functions.spelled_out(args, kwargs)
    if not (args and isinstance(args[0], str | torch.device | torch.Tensor)) and not (
        kwargs.keys() & {"device", "other", "tensor"}
    ):
        return _Base.to(tensor, *args, **kwargs)
    rest = {name: value for name, value in kwargs.items() if name not in ("other", "tensor")}
    first = args[0] if args else kwargs.get("other", kwargs.get("tensor", rest.pop("device", None)))
    rest.pop("device", None)
    if first is None or is_faking() or torch._subclasses.FakeTensor in type(tensor).__mro__:
        return _Base.to(tensor, *args, **kwargs)
    if isinstance(first, torch.Tensor):
        device, others = first.device, (first.dtype, *args[1:])
    else:
        device, others = gpus.as_device(first), args[1:]
    place = gpus.place_of(device)
    if place is None:
        return _Base.to(tensor, device, *others, **rest)
    source = memory.place(tensor)
    if place != source:
        others, rest["copy"] = others[:2], True
    with functions.asking_for(place):
        moved = _Base.to(tensor, CPU_DEVICE, *others, **rest)
    if place != source:
        _after_move(moved, source, place)
    return moved


def _after_move(moved: torch.Tensor, source: int, place: int) -> None:
    if place != CPU and type(moved) in _PLAIN:
        with torch._C.DisableTorchFunction():
            memory.tag(moved, place)  # printing and copying turn dispatch modes off
    if moved.grad_fn is not None:
        home = gpus.device_at(source)
        moved.grad_fn.register_hook(
            lambda grads, _: tuple(grad if grad is None else grad.to(home) for grad in grads)
        )


@_method
def cuda(
    tensor: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    __tracebackhide__ = True
    wanted = gpus.as_device("cuda" if device is None else device)
    if wanted.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return tensor.to(wanted, non_blocking=non_blocking, memory_format=memory_format)


@_method
def cpu(tensor: torch.Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Any:
    __tracebackhide__ = True
    return tensor.to(CPU_DEVICE, memory_format=memory_format)


@_method
def type_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    __tracebackhide__ = True
    return tensor.to(other)


def _type(tensor: torch.Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    __tracebackhide__ = True
    if dtype is None:
        name = _Base.type(tensor)
        on_gpu = tensor.is_cuda and not name.startswith(_GPU_TYPE)
        return name.replace("torch.", _GPU_TYPE) if on_gpu else name
    if isinstance(dtype, torch.dtype):
        return _Base.type(tensor, dtype, non_blocking)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if not name.startswith(_GPU_TYPE):
        return _Base.type(tensor.cpu(), dtype, non_blocking)
    moved = tensor if tensor.is_cuda else tensor.cuda()
    return _Base.type(moved, name.replace(_GPU_TYPE, "torch."), non_blocking)


_type.__name__ = "type"
type_ = _method(_type)


def legacy_type(name: str) -> type:
    """`torch.cuda.FloatTensor` and its like."""
    on_cpu = getattr(torch, name)

    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_cpu(*args).cuda(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_cpu) and value.is_cuda

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


def setting_default_type(plain: Callable[[Any], None]) -> Callable[[Any], None]:
    """`torch.set_default_tensor_type`, for which a GPU's type sets the default device."""

    def set_default(kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        plain(name.replace(_GPU_TYPE, "torch."))
        torch.set_default_device("cuda" if name.startswith(_GPU_TYPE) else None)

    return set_default


def _read_by_host(tensor: torch.Tensor, name: str) -> None:
    """For the methods that read memory with no operator."""
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction():
        tag = memory.of(tensor)
        if tag is None or not tag.firm:
            return
        stream = None if tag.place == CPU else streams.current(tag.place)
        accesses.record(stream.name if stream else HOST, tensor, tag, False, accesses.Site(name))
    if stream:
        stream.synchronize()


@_method
def numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    __tracebackhide__ = True
    if force:
        return _Base.numpy(tensor.detach().cpu(), force=True)
    with torch._C.DisableTorchFunction():
        tag = memory.of(tensor)
    if tag and tag.firm and tag.place != CPU:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    _read_by_host(tensor, "numpy")
    return _Base.numpy(tensor)


@_method
def tolist(tensor: torch.Tensor) -> Any:
    __tracebackhide__ = True
    _read_by_host(tensor, "tolist")
    return _Base.tolist(tensor)


@_method
def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    with torch._C.DisableTorchFunction():
        tag = memory.of(tensor)
    return tag is not None and tag.firm and tag.place == CPU


@_method
def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    __tracebackhide__ = True
    return tensor if tensor.is_pinned() else functions.pinned(tensor.clone())


@_method
def record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
    if not tensor.is_cuda:
        raise NotImplementedError(
            "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
        )


def make_wrapper_subclass(kind: type, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Such a tensor has a device and no data. Autograd must take it for a CPU tensor."""
    device = kwargs.get("device")
    place = None if device is None or is_faking() else gpus.place_of(gpus.as_device(device))
    if place is None or place == CPU:
        return _Base._make_wrapper_subclass(kind, *args, **kwargs)  # type: ignore[no-any-return]
    with torch._C.DisableTorchFunction():
        wrapper = _Base._make_wrapper_subclass(kind, *args, **{**kwargs, "device": CPU_DEVICE})
        memory.tag_storage(_Base.untyped_storage(wrapper), place, counted=False)
    return wrapper  # type: ignore[no-any-return]
