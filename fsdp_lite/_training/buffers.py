"""Casts buffers for mixed precision, and keeps their exact values for state dicts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_EXACT = "_fsdp_lite_exact_buffers"  # on a module: by name, each as it was before the cast


def cast(modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
    originals: dict[torch.Tensor, torch.Tensor] = {}  # modules may share a buffer
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is None or not buffer.is_floating_point():
                continue
            original = originals.setdefault(buffer, buffer.data)
            if original.dtype != dtype and name not in module._non_persistent_buffers_set:
                _exact_values(module)[name] = original.cpu()
            buffer.data = buffer.data.to(dtype)


def exact(module: nn.Module, name: str) -> torch.Tensor:
    """The buffer in its own dtype. Elements that have not changed since the cast are unrounded."""
    buffer = module._buffers[name]
    assert buffer is not None
    original: torch.Tensor | None = vars(module).get(_EXACT, {}).get(name)
    if original is None:
        return buffer
    widened = buffer.detach().to(original.dtype, copy=True)
    if original.shape != buffer.shape:
        return widened
    original = original.to(buffer.device)
    return torch.where(original.to(buffer.dtype) == buffer, original, widened)


def remember(module: nn.Module, name: str, value: object) -> None:
    """Notes the exact value that is being loaded into a buffer."""
    values = vars(module).get(_EXACT, {})
    if name in values and isinstance(value, torch.Tensor) and not value.is_meta:
        values[name] = value.detach().to("cpu", values[name].dtype, copy=True)


def save_exact(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in vars(module)[_EXACT]:
        if prefix + name in state and module._buffers.get(name) is not None:
            state[prefix + name] = exact(module, name)


def _load_exact(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in vars(module)[_EXACT]:
        remember(module, name, state.get(prefix + name))


def _exact_values(module: nn.Module) -> dict[str, torch.Tensor]:
    if _EXACT not in vars(module):
        handle = module._register_state_dict_hook(save_exact)
        # The module's own hooks may rename the keys.
        module._state_dict_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        module._register_load_state_dict_pre_hook(_load_exact, with_module=True)
    values: dict[str, torch.Tensor] = vars(module).setdefault(_EXACT, {})
    return values
