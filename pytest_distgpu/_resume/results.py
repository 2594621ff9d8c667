"""Compares what two runs of a job returned."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.stacks import grouped, name_ranks
from .in_rank import Leaves

_OTHERS_SHOWN = 5


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


def why_unfit(results: Sequence[Leaves]) -> str | None:
    """Says why comparing with these results of all ranks would prove nothing, if that is so."""
    if not any(results):
        return (
            "train returns nothing to compare: return its final state, such as "
            "{'model': model.state_dict(), 'optimizer': optimizer.state_dict()}"
        )
    for rank, leaves in enumerate(results):
        for path, leaf in leaves.items():
            if isinstance(leaf, torch.Tensor) and leaf.numel() > 1 and leaf.isnan().all():
                return (
                    f"{path} is all NaN on rank {rank} after an unbroken run, which would hide "
                    "any difference: keep the job from diverging, or leave that tensor out"
                )
    return None


def first_difference(
    actual: Sequence[Leaves], expected: Sequence[Leaves], tolerance: Tolerance, labels: str
) -> str | None:
    """Describes the first leaf that differs between two runs, or returns None.

    A rank that the expected run did not have is compared with its last one, if it returns
    anything. `labels` is a format for the two values, such as "resumed: {}; unbroken: {}".
    """
    differences: dict[str, dict[int, str]] = {}  # by path, then by rank
    for rank, got in enumerate(actual):
        if rank >= len(expected) and not got:
            continue
        wanted = expected[min(rank, len(expected) - 1)]
        for path in wanted | got:
            if text := _difference(got.get(path), wanted.get(path), tolerance, labels):
                differences.setdefault(path, {})[rank] = text
    if not differences:
        return None
    first, *others = differences
    rank, text = next(iter(differences[first].items()))
    lines = [f"{first} differs on {name_ranks(differences[first])}", f"  on rank {rank}, {text}"]
    # One value of each top-level key comes first: a lost scheduler shows after a thousand weights.
    turns = itertools.zip_longest(*grouped(others, lambda path: path.partition("]")[0]))
    for path in itertools.islice(filter(None, itertools.chain(*turns)), _OTHERS_SHOWN):
        lines.append(f"so does {path} on {name_ranks(differences[path])}")
    if len(others) > _OTHERS_SHOWN:
        lines.append(f"and so do {len(others) - _OTHERS_SHOWN} more values")
    return "\n".join(lines)


def _difference(got: object, wanted: object, tolerance: Tolerance, labels: str) -> str | None:
    if isinstance(got, float | complex) and isinstance(wanted, float | complex):
        got, wanted = _as_tensor(got), _as_tensor(wanted)
    if not isinstance(got, torch.Tensor) or not isinstance(wanted, torch.Tensor):
        is_tensor = isinstance(got, torch.Tensor) or isinstance(wanted, torch.Tensor)
        if not is_tensor and got == wanted:
            return None
        text = labels.format(_brief(got), _brief(wanted))
        if type(got) is type(wanted) and type(got).__eq__ is object.__eq__:
            text += " (its class has no __eq__: return tensors or plain data)"
        return text
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return labels.format(_brief(got), _brief(wanted))
    wrong = _wrong_elements(got, wanted, tolerance).nonzero().flatten()
    if not len(wrong):
        return None
    index = wrong[0]
    text = labels.format(got.flatten()[index].item(), wanted.flatten()[index].item())
    if not got.shape:
        return text
    place = [int(i) for i in torch.unravel_index(index, got.shape)]
    return f"{len(wrong)} of {got.numel()} elements, the first at {place}: {text}"


def _as_tensor(number: float | complex) -> torch.Tensor:
    dtype = torch.complex128 if isinstance(number, complex) else torch.float64
    return torch.tensor(number, dtype=dtype, device="cpu")


def _wrong_elements(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """Returns a flat mask. Without a tolerance, the bits must be equal."""
    # Not contiguous(), which leaves a single element with a stride that view() refuses.
    got, wanted = (t.flatten().clone(memory_format=torch.contiguous_format) for t in (got, wanted))
    is_inexact = got.is_floating_point() or got.is_complex()
    if is_inexact and (tolerance.rtol or tolerance.atol):
        wide = torch.complex128 if got.is_complex() else torch.float64
        rtol, atol = tolerance.rtol, tolerance.atol
        return ~got.to(wide).isclose(wanted.to(wide), rtol, atol, equal_nan=True)
    bytes_differ = got.view(torch.uint8) != wanted.view(torch.uint8)
    return bytes_differ.view(got.numel(), got.element_size()).any(1)


def _brief(leaf: object) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return "missing" if leaf is None else reprlib.repr(leaf)
