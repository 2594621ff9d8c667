"""Finds out how `parallelize` cuts a model, by giving it one whose elements hold their own indexes.

The parameters are numbered as if they were flattened and joined. A dtype holds only so many bits of
an index, so a large model or a narrow dtype takes several calls, each for the next bits.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .compare import dense, is_inexact
from .wrappers import WrappedModel

__tracebackhide__ = True


@dataclass(frozen=True)
class ElementMap:
    """Says that `local.flatten()[local_index]` is a copy of `whole.flatten()[index]`.

    The indexes are None where the local tensor is the whole parameter, as it is.
    """

    local_name: str
    name: str
    local_index: torch.Tensor | None = None
    index: torch.Tensor | None = None


@dataclass(frozen=True)
class ProbeResult:
    """What this rank's parameters turned out to hold."""

    placements: list[ElementMap]
    shapes: dict[str, torch.Size]  # of the local tensors
    altered: list[str]  # local tensors with elements that are neither copies nor zeros


def probe(model: nn.Module, parallelize: Callable[[Any], Any]) -> ProbeResult:
    """Calls `parallelize` on numbered copies of `model`, and reads the numbers back. Collective."""
    parameters = {name: p for name, p in model.named_parameters() if is_inexact(p.dtype)}
    starts = [0, *itertools.accumulate(p.numel() for p in parameters.values())]
    bits = min(precision(p.dtype) for p in parameters.values())
    # The top bit is always set, so that padding and rescaled weights do not read as indexes.
    top = 1 << bits

    indexes: dict[str, torch.Tensor] = {}  # negative where an element holds none
    altered: dict[str, None] = {}
    for shift in range(0, starts[-1].bit_length(), bits):
        numbered = copy.deepcopy(model)
        for name, start, end in zip(parameters, starts, starts[1:], strict=False):
            parameter = numbered.get_parameter(name).detach()
            digits = (torch.arange(start, end, device="cpu") >> shift) % top
            parameter.copy_((top + digits).view(parameter.shape))
        for name, tensor in _distinct(WrappedModel(numbered, parallelize).weights()):
            values = dense(tensor).real.to("cpu", torch.float64)
            valid = (values >= top) & (values < 2 * top) & (values == values.floor())
            valid &= precision(tensor.dtype) >= bits  # rounded indexes would look valid
            if values[~valid].any():
                altered[name] = None
            earlier = indexes.get(name)
            if earlier is None or earlier.shape != values.shape:
                earlier = torch.full_like(values, -1 if shift else 0, dtype=torch.int64)
            digits = (values - top).where(valid, 0).long()
            indexes[name] = (earlier + (digits << shift)).where(valid & (earlier >= 0), -1)

    placements = []
    for local_name, local in indexes.items():
        index, local_index = local.flatten().sort()
        bounds = torch.searchsorted(index, index.new_tensor(starts)).tolist()
        for name, start, low, high in zip(parameters, starts, bounds, bounds[1:], strict=False):
            if low < high:
                placements.append(
                    ElementMap(local_name, name, local_index[low:high], index[low:high] - start)
                )
    return ProbeResult(placements, {name: t.shape for name, t in indexes.items()}, list(altered))


def precision(dtype: torch.dtype) -> int:
    """Returns the number of bits that the dtype keeps below a number's top one."""
    return round(-math.log2(torch.finfo(dtype).eps))


def _distinct(local: Mapping[str, torch.Tensor | None]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each floating-point tensor once, under its first name."""
    seen = set()
    for name, tensor in local.items():
        if tensor is not None and is_inexact(tensor.dtype) and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
