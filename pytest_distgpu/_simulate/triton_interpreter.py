"""Makes Triton's interpreter right where it would give wrong values, and skip where it gives up.

NumPy has no bfloat16, so triton/runtime/interpreter.py keeps such values as uint16, and computes
with those bits as if they were integers. Here they are widened to float32, and rounded back.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from . import unsupported


def correct() -> None:
    """Patches the interpreter, which has just been imported."""
    module = _interpreter()
    builder = module.InterpreterBuilder
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_dot"):
        setattr(builder, name, _computing(getattr(builder, name)))
    builder.cast_impl = _casting(builder.cast_impl)
    builder.create_atomic_rmw = _unless_bfloat16(builder.create_atomic_rmw)
    builder.create_extern_elementwise = unsupported.skipping("libdevice in a Triton kernel")
    builder.create_inline_asm = unsupported.skipping("assembly in a Triton kernel")
    for reduction in module.ReduceOps, module.ScanOps:
        reduction.apply_impl = _reducing(reduction.apply_impl)


def skip_libdevice() -> None:
    """Its functions are empty until Triton's compiler replaces them, by module and name."""
    module = sys.modules["triton.language.extra.libdevice"]
    for name, stub in list(vars(module).items()):
        if isinstance(stub, FunctionType):
            refuse = unsupported.skipping(f"libdevice.{name}() in a Triton kernel")
            setattr(module, name, functools.wraps(stub)(refuse))


def _interpreter() -> Any:
    return sys.modules["triton.runtime.interpreter"]


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, _interpreter().TensorHandle) and value.dtype.scalar.is_bf16()


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    module = _interpreter()
    data = (value.data.astype("uint32") << 16).view("float32")
    return module.TensorHandle(data, module.tl.float32)


def _rounded(handle: Any) -> Any:
    if handle.data.dtype != "float32":  # as of a comparison
        return handle
    module = _interpreter()
    bits = torch.tensor(handle.data, device="cpu").bfloat16().view(torch.uint16).numpy()
    return module.TensorHandle(bits, module.tl.bfloat16)


def _computing(plain: Callable[..., Any]) -> Callable[..., Any]:
    """A method whose result has the dtype of its last operand."""

    def compute(builder: Any, *args: Any) -> Any:
        result = plain(builder, *map(_widened, args))
        operands = [each for each in args if isinstance(each, type(result))]
        return _rounded(result) if _is_bfloat16(operands[-1]) else result

    return compute


def _casting(plain: Callable[..., Any]) -> Callable[..., Any]:
    def cast(builder: Any, source: Any, kind: Any) -> Any:
        if kind.scalar.is_bf16():
            return _rounded(plain(builder, _widened(source), _interpreter().tl.float32))
        return plain(builder, _widened(source), kind)

    return cast


def _reducing(plain: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(operation: Any, inputs: tuple[Any, ...]) -> Any:
        if not any(each.dtype.is_bf16() for each in inputs):
            return plain(operation, inputs)
        tl = _interpreter().tl
        wide = tuple(each.to(tl.float32) if each.dtype.is_bf16() else each for each in inputs)
        results = plain(operation, wide)
        if not isinstance(results, list | tuple):
            results = [results]
        return [result.to(given.dtype) for result, given in zip(results, inputs, strict=True)]

    return reduce


def _unless_bfloat16(plain: Callable[..., Any]) -> Callable[..., Any]:
    def update(builder: Any, *args: Any) -> Any:
        if any(map(_is_bfloat16, args)):
            unsupported.skip("an atomic operation on bfloat16 in a Triton kernel")
        return plain(builder, *args)

    return update
