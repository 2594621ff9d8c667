"""What cannot be simulated skips the test, and names the feature."""

from __future__ import annotations

import functools
import re
import sys
import unittest
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

_DRIVER_CALL = r"_(?:cuda|nccl)_[a-z]\w*"

# They are told each reason, since a child process has no test of its own to skip.
listeners: list[Callable[[str], None]] = []


def skip(feature: str) -> NoReturn:
    """pytest's exception is no `Exception`, so a fallback in the tested code cannot hide it."""
    __tracebackhide__ = True
    reason = f"simulated GPUs cannot run {feature}"
    for listener in listeners:
        listener(reason)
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


def driver_calls() -> dict[str, Callable[..., NoReturn]]:
    """A function that skips for each of `torch._C` that calls the driver.

    A CPU build lacks them, but its type stubs declare them.
    """
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text("utf-8")
    names = re.findall(rf"\ndef ({_DRIVER_CALL})", stubs)
    names += (name for name in vars(torch._C) if re.fullmatch(_DRIVER_CALL, name))
    return {name: skipping(f"the driver call torch._C.{name}()") for name in names}


def exporting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.__dlpack__`."""

    @functools.wraps(plain)
    def export(tensor: torch.Tensor, **options: Any) -> Any:
        __tracebackhide__ = True
        if tensor.is_cuda:
            skip("DLPack, which hands a GPU tensor to another library")
        return plain(tensor, **options)

    return export


def building_extensions(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`_jit_compile`, behind `load` and `load_inline` of `torch.utils.cpp_extension`."""

    @functools.wraps(plain)
    def build(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_cuda_file = sys.modules[plain.__module__]._is_cuda_file
        files = [sources] if isinstance(sources, str) else sources
        if kwargs.get("with_cuda") or any(map(is_cuda_file, files)):
            skip(f"the CUDA extension {name}, or build it")
        return plain(name, sources, *args, **kwargs)

    return build
