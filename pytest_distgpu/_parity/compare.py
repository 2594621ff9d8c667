"""Tolerances, and the comparison of two tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

# One element always fits some factor, and two are often each other's negative, as under softmax.
_ELEMENTS_FOR_A_FACTOR = 4


def is_inexact(dtype: torch.dtype) -> bool:
    """Returns whether the dtype is floating-point or complex, as one that trains must be."""
    return dtype.is_floating_point or dtype.is_complex


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps every name of a parameter to its first. A tied parameter has several."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[p] for name, p in model.named_parameters(remove_duplicate=False)}


def default_rtol(dtypes: Iterable[torch.dtype]) -> float:
    """Returns the tolerance of the coarsest dtype, whose rounding reaches every other number."""
    by_eps = {
        torch.finfo(torch.float64).eps: 1e-10,
        torch.finfo(torch.float32).eps: 5e-5,
        torch.finfo(torch.float16).eps: 1e-2,
    }
    return max(by_eps.get(torch.finfo(dtype).eps, 5e-2) for dtype in filter(is_inexact, dtypes))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor detached, dense and in at least float32, fit for arithmetic."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def largest(tensor: torch.Tensor | None) -> float:
    """Returns the largest finite magnitude."""
    if tensor is None or not tensor.numel():
        return 0.0
    tensor = dense(tensor)
    if not tensor.is_complex():  # without a copy, which is most of the cost for a large model
        low, high = map(float, tensor.aminmax())
        if math.isfinite(high - low):
            return max(abs(low), abs(high))
    return float(tensor.abs().nan_to_num_(0.0, 0.0).max())


@dataclass(frozen=True)
class Shard:
    """What this rank holds of one parameter's weight or gradient."""

    name: str  # in the reference
    values: torch.Tensor | None
    index: torch.Tensor | None  # into the flattened parameter; None if `values` is all of it
    local_name: str


@dataclass(frozen=True)
class Difference:
    """One thing that differs from the reference."""

    what: str  # "the gradient of 'head.bias'"
    detail: str
    parameter: str | None = None  # by its first name


def difference(
    actual: torch.Tensor | None,
    expected: torch.Tensor | None,
    allowed: float | torch.Tensor,
    index: torch.Tensor | None = None,
) -> str | None:
    """Says how the two differ, or returns None if they are within `allowed` of each other.

    With an `index`, `actual` has only those elements of the flattened `expected`.
    """
    if actual is None or expected is None:
        if actual is expected:
            return None
        return f"wrapped: {_summary(actual)}; one process: {_summary(expected)}"
    shape = expected.shape
    if index is not None:
        expected = dense(expected).flatten()[index]
        allowed = allowed.flatten()[index] if isinstance(allowed, torch.Tensor) else allowed
    if actual.shape != expected.shape:
        return f"wrapped: shape {list(actual.shape)}; one process: shape {list(expected.shape)}"
    expected = dense(expected)
    actual = dense(actual).to(expected.device)
    error = actual - expected
    error = error.abs() if error.is_complex() else error.abs_()
    if not error.numel() or (error.max().isfinite() and (error <= allowed).all()):
        return None
    # Equal infinities, as in a mask, pass. A NaN passes neither test.
    wrong = ~(((error <= allowed) & error.isfinite()) | (actual == expected))
    if not wrong.any():
        return None
    worst = int(error.nan_to_num(torch.inf, torch.inf).where(wrong, -1.0).argmax())
    got, wanted, gap, limit = (
        tensor.reshape(-1)[worst].item()
        for tensor in (
            actual,
            expected,
            error,
            torch.as_tensor(allowed, dtype=torch.float64).expand(error.shape),
        )
    )
    share = f" = {100 * gap / abs(wanted):.3g}%" if wanted and error.isfinite().all() else ""
    text = (
        f"wrapped: {got:.8g}; one process: {wanted:.8g}; "
        f"off by {gap:.3g}{share}, allowed {limit:.3g}"
    )
    is_part = expected.numel() != shape.numel()
    if shape:
        flat = torch.tensor(worst) if index is None else index[worst]
        place = [int(i) for i in torch.unravel_index(flat, shape)]
        count = f"{int(wrong.sum())} of {wrong.numel()} elements{' on this rank' * is_part}"
        text = f"{count}, the worst at {place}\n{text}"
    if (factor := _common_factor(actual, expected)) is not None:
        subject = "this rank's shard" if is_part else "the whole tensor"
        text += f"\n{subject} is {factor:.5g} times what it should be"
    return text


def scalar_difference(actual: float, expected: float, allowed: float) -> str | None:
    """Does for two numbers what `difference` does for two tensors."""
    pair = torch.tensor([actual, expected], dtype=torch.float64, device="cpu")
    return difference(pair[0], pair[1], allowed)


def _summary(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"values up to {largest(tensor):.3g}" if dense(tensor).any() else "zeros"


def _common_factor(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    """Returns the one factor that explains nearly all of the difference, if it is not by chance."""
    if expected.numel() < 2 or expected.is_complex() or not expected.any():
        return None
    actual, expected = actual.double(), expected.double()
    factor = float((actual * expected).sum() / expected.square().sum())
    unexplained = (actual - factor * expected).norm() / (actual - expected).norm()
    if not unexplained < 0.01:
        return None
    fitting = expected[(actual - factor * expected).abs() < 0.01 * (actual - expected).abs()]
    magnitudes = fitting.abs().log().round(decimals=3).unique()
    if len(magnitudes) >= _ELEMENTS_FOR_A_FACTOR or _is_round(factor):
        return factor
    return None


def _is_round(factor: float) -> bool:
    """Such as 2, 1/3 or -1, which chance does not give."""
    if not factor:
        return True
    ratio = factor if abs(factor) >= 1 else 1 / factor
    return round(ratio) != 1 and abs(ratio - round(ratio)) < 5e-4
