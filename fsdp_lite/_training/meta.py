"""Gives storage and values to a module that was built on the meta device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .slots import stored_parameters

InitFunction = Callable[[nn.Module], object]

_BLANK_BYTE = 0xA5  # for the dtypes that have no NaN; no bool has it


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
        real = _blank(torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)
    with torch.no_grad(), _StayBlank():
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
        if key in after and _has_blanks(after[key]):
            raise ValueError(
                f"{f'{name}.{key}'.lstrip('.')!r} was on the meta device, and "
                f"{'param_init_fn' if init else 'reset_parameters()'} gave it no value. Pass a "
                "param_init_fn that sets each parameter and buffer of the module that it is given."
            )


class _StayBlank(TorchFunctionMode):
    """Keeps `to_empty()` in an init function from passing off stale memory as values."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return _blank(result) if func is torch.empty_like and result.is_contiguous() else result


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """Fills a tensor so that what an init function leaves out shows."""
    if _has_nan(tensor):
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(_BLANK_BYTE)
    return tensor


def _has_blanks(tensor: torch.Tensor) -> bool:
    if _has_nan(tensor):
        return bool(tensor.isnan().any())
    if not tensor.numel():
        return False
    width = tensor.element_size()
    blank = (tensor.contiguous().view(-1).view(torch.uint8) == _BLANK_BYTE).view(-1, width).all(1)
    # An integer may have that value by chance, so it takes a run that is too long for chance.
    run = math.ceil((math.log2(len(blank)) + 24) / (8 * width))
    run = 1 if tensor.dtype == torch.bool else min(run, len(blank))
    return bool(blank.unfold(0, run, 1).all(1).any())
