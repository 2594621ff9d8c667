"""Loads the C++ device, and carries calls between it and this package."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core import torch_private
from . import build

_Function = TypeVar("_Function", bound=Callable[..., Any])

_library = ctypes.PyDLL(str(build.library()))
_hooks: dict[str, Callable[..., Any]] = {}
_operators = torch.library.Library("distgpu", "DEF")
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SIGNATURES = {
    "host_alias": "Tensor tensor",
    "hold": "Tensor tensor",
    "touch": "Tensor tensor, bool writes, int stream, str operation",
    "resize_storage": "Storage storage, int size",
    "default_generator": "int gpu",
    "premul_factor": "__torch__.torch.classes.c10d.ReduceOp op",
}


def hook(function: _Function) -> _Function:
    """Lets the C++ call a function by its name, with `call_python()`."""
    _hooks[function.__name__] = function
    return function


def _call_hook(name: str, arguments: list[Any]) -> Any:
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction():
        return _hooks[name](*arguments)


def install() -> None:
    """Registers the device with torch. The hooks must all have been defined."""
    torch_private.hide_from_compiler(_call_hook)
    _operators.define("hook(str name, Any[] arguments) -> Any")
    _operators.impl("hook", _call_hook, "CPU")
    for name, signature in _SIGNATURES.items():
        _operators.define(f"{name}({signature}) -> Any")
        _library.implement(f"distgpu::{name}".encode())
    _library.install()
    atexit.register(_library.python_exits)


def _function(name: str, argument_count: int) -> Callable[..., int]:
    function = getattr(_library, name)
    function.argtypes, function.restype = [ctypes.c_int64] * argument_count, ctypes.c_int64
    return function  # type: ignore[no-any-return]


set_gpus = _function("set_gpus", 2)  # how many are visible, and whether CUDA has started
get_gpu = _function("get_gpu", 0)
set_gpu = _function("set_gpu", 1)
get_stream = _function("get_stream", 1)  # the id of a GPU's current stream
set_stream = _function("set_stream", 2)
streams_handed_out = _function("streams_handed_out", 2)  # by a GPU's pool of one priority
next_tick = _function("next_tick", 0)
set_checks_races = _function("set_checks_races", 1)
set_counts_memory = _function("set_counts_memory", 1)  # in this thread; returns what it was
set_capturing = _function("set_capturing", 1)
set_holds_up = _function("set_holds_up", 1)
set_observes_host = _function("set_observes_host", 1)
set_memory = _function("set_memory", 3)  # a GPU, its memory, and how much of that may be used
pin_range = _function("pin_range", 2)
unpin_range = _function("unpin_range", 1)


def run_whole(operator: Any) -> None:
    """Gives the device an operator that would otherwise be put together from others."""
    schema = operator._schema
    _library.run_whole(schema.name.encode(), schema.overload_name.encode())


def _call(name: str, *arguments: Any) -> Any:
    """Calls an operator of `device.cpp`, out of the sight of modes and autograd."""
    __tracebackhide__ = True
    operator = getattr(torch.ops.distgpu, name).default
    return torch_private.redispatcher(operator)(_ON_CPU, *arguments)


def host_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the bytes of a dense GPU tensor. What is done to it is not checked."""
    __tracebackhide__ = True
    return _call("host_alias", tensor)  # type: ignore[no-any-return]


def hold(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU tensor that keeps the memory that `tensor` has now, even if its storage is resized."""
    return _call("hold", tensor)  # type: ignore[no-any-return]


def touch(tensor: torch.Tensor, writes: bool, stream: int, operation: str) -> None:
    """Gives a stream an access that no operator makes, and checks it for races."""
    __tracebackhide__ = True
    _call("touch", tensor, writes, stream, operation)


def resize_storage(storage: torch.UntypedStorage, size: int) -> None:
    __tracebackhide__ = True
    _call("resize_storage", storage, size)


def default_generator(gpu: int) -> torch.Generator:
    return _call("default_generator", gpu)  # type: ignore[no-any-return]


def premul_factor(reduce_op: Any) -> float | torch.Tensor:
    """The factor of a `PREMUL_SUM`, as a c10d operator is given it."""
    return _call("premul_factor", reduce_op)  # type: ignore[no-any-return]
