"""The tensors, models and optimizers that globals of the user's modules hold.

A rank has its own of each, as the import made it. That one must be replaced if a fixture has
written to it, or has given a value that shares its tensors, as an optimizer of a global model does.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._item.program_state import Place

if TYPE_CHECKING:
    import torch


def versions(modules: Mapping[Any, types.ModuleType]) -> dict[Place, list[int]]:
    """For each global that holds tensors, how often torch has counted a write to each of them."""
    return {
        (file, name): [*_versions(tensors)]
        for file, module in modules.items()
        for name, value in list(vars(module).items())
        if (tensors := tensors_of(value))
    }


def tensors_of(value: Any) -> list[torch.Tensor]:
    """A tensor itself, the parameters and buffers of a model, or an optimizer's parameters."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(kind, torch.Tensor):
        return [value]
    if torch and issubclass(kind, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if torch and issubclass(kind, torch.optim.Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    return []


def _versions(tensors: list[torch.Tensor]) -> Iterator[int]:
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # an inference tensor has no count
            yield tensor._version
