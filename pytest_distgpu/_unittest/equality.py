"""`assertEqual` for values that hold tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

__unittest = True  # hides these frames from tracebacks


class Incomparable(AssertionError):
    """Raised when the comparison itself failed, so that `assertNotEqual` fails too."""


def assert_equal(
    first: Any,
    second: Any,
    msg: Any,
    rtol: float | None,
    atol: float | None,
    plain: Callable[[Any, Any, Any], None],
) -> None:
    if rtol is not None or atol is not None:
        rtol, atol = rtol or 0.0, atol or 0.0

    def compare(a: Any, b: Any, path: str) -> None:
        note = " ".join(filter(None, [path and f"at {path}", msg and str(msg)])) or None
        if (a is None and _is_array(b)) or (b is None and _is_array(a)):
            raise AssertionError(f"{a!r} != {b!r}\n{note or ''}".rstrip())
        if _is_array(a) or _is_array(b) or (rtol is not None and isinstance(a, int | float)):
            try:
                torch.testing.assert_close(*_as_tensors(a, b), rtol=rtol, atol=atol)
            except (AssertionError, TypeError, ValueError, RuntimeError) as error:
                kind = AssertionError if isinstance(error, AssertionError) else Incomparable
                raise kind(f"{error}\n{note or ''}".rstrip()) from None
        elif rtol is None and not _holds_array(a) and not _holds_array(b):
            plain(a, b, note)
        elif isinstance(a, Mapping) and isinstance(b, Mapping):
            plain(set(a), set(b), note)
            for key in a:
                compare(a[key], b[key], f"{path}[{key!r}]")
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            plain(len(a), len(b), f"lengths differ {note or ''}".rstrip())
            for index, pair in enumerate(zip(a, b, strict=True)):
                compare(pair[0], pair[1], f"{path}[{index}]")
        else:
            plain(a, b, note)

    compare(first, second, "")


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _holds_array(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_array, value.values()))
    return any(map(_holds_array, value)) if isinstance(value, list | tuple) else _is_array(value)


def _as_tensors(a: Any, b: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A number or a list takes the other side's dtype, unless that would round it."""

    def convert(value: Any, other: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        if not isinstance(other, torch.Tensor):
            return torch.as_tensor(value, dtype=None if _is_array(value) else torch.float64)
        exact = torch.as_tensor(value, device=other.device)
        converted = torch.as_tensor(value, device=other.device, dtype=other.dtype)
        if not (other.is_floating_point() or other.is_complex() or converted.eq(exact).all()):
            return exact
        return (
            converted.reshape(other.shape) if exact.ndim == 0 and other.numel() == 1 else converted
        )

    return convert(a, b), convert(b, a)
