"""Gives storage and values to a module that was built on the meta device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from .slots import stored_parameters

InitFunction = Callable[[nn.Module], object]


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**stored_parameters(module), **dict(module.named_buffers(recurse=False))}


def default_init(module: nn.Module) -> Callable[[], object] | None:
    # The second is the spelling of nn.MultiheadAttention.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def materialize(
    module: nn.Module, name: str, device: torch.device, init: InitFunction | None
) -> None:
    """For the module's own tensors. They keep their identity, and so their ties."""
    before = own_tensors(module)
    empty = [key for key, tensor in before.items() if tensor.is_meta]
    for key in empty:
        tensor = before[key]
        fill = torch.nan if tensor.is_floating_point() else 0  # NaN shows what init leaves out
        real = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)
    with torch.no_grad():
        if init is not None:
            init(module)
        elif reset := default_init(module):
            reset()
        for key, parameter in stored_parameters(module).items():
            if key in before and parameter is not before[key]:
                before[key].data = parameter.data
                setattr(module, key, before[key])
    after = own_tensors(module)
    for key in empty:
        if key in after and after[key].isnan().any():
            raise ValueError(
                f"{f'{name}.{key}'.lstrip('.')!r} was on the meta device, and "
                f"{'param_init_fn' if init else 'reset_parameters()'} gave it no value. Pass a "
                "param_init_fn that sets each parameter and buffer of the module that it is given."
            )
