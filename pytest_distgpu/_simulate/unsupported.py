"""What cannot be simulated skips the test, and names the feature."""

from __future__ import annotations

import functools
import inspect
import sys
import unittest
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from . import memory


def skip(feature: str) -> NoReturn:
    """pytest's exception is no `Exception`, so a fallback in the tested code cannot hide it."""
    __tracebackhide__ = True
    reason = f"simulated GPUs cannot run {feature}"
    if pytest := sys.modules.get("pytest"):
        pytest.skip(reason, allow_module_level=True)
    raise unittest.SkipTest(reason)


def skipping(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        __tracebackhide__ = True
        skip(feature)

    return refuse


class Runtime(SimpleNamespace):
    """`torch.cuda.cudart()`. A function that it was not given skips."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return skipping(f"the CUDA runtime's {name}()")


def driver_calls() -> dict[str, str]:
    """Each C function that `torch.cuda` calls, with the name of a function that calls it."""
    found = {}
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.nccl, torch.cuda.tunable):
        for name, function in vars(module).items():
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                for called in inspect.unwrap(function).__code__.co_names:
                    if called.startswith(("_cuda_", "_nccl_")):
                        found[called] = f"{module.__name__}.{name}()"
    return found


def exporting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.__dlpack__`."""

    def export(tensor: torch.Tensor, **options: Any) -> Any:
        __tracebackhide__ = True
        if tensor.is_cuda:
            skip("DLPack, which hands a GPU tensor to another library")
        return plain(tensor, **options)

    return export


def compile_off_gpus(
    plain: Callable[..., Any], unsimulated: Callable[[], Any]
) -> Callable[..., Any]:
    """`torch.compile`, whose result runs only while nothing is on a GPU."""

    def guarded(compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if memory.is_in_use():
                skip("torch.compile, which makes Triton kernels")
            with unsimulated():
                return compiled(*args, **kwargs)

        return run

    @functools.wraps(plain)
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        compiled = plain(model, **options)
        if options.get("disable"):
            return compiled
        if isinstance(compiled, torch.nn.Module):
            compiled.forward = guarded(compiled.forward)
            return compiled
        return guarded(compiled)

    return compile
