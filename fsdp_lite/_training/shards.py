"""The parts of a model, by the names that the model has without its wrappers."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from .ddp import DDP
from .fsdp import FSDP
from .slots import stored_parameters


def plain_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module but the wrappers, with the prefix of its keys; a shared one under each."""
    while isinstance(model, FSDP | DDP):
        model = model.module
    yield prefix, model
    for name, child in model._modules.items():
        if child is not None:
            yield from plain_modules(child, f"{prefix}{name}.")


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Tied parameters appear under each of their names."""
    return {
        prefix + name: parameter
        for prefix, module in plain_modules(model)
        for name, parameter in stored_parameters(module).items()
    }


def plain_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Where each buffer of a state dict is: not those registered with `persistent=False`."""
    return {
        prefix + name: (module, name)
        for prefix, module in plain_modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }
