"""A model's whole state, under the keys that it has without its wrappers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import buffers
from .copies import unwatched
from .ddp import DDP
from .rollback import restored_on_error
from .shards import plain_buffers, plain_modules, plain_parameters


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of what the unwrapped model's `state_dict()` would be. Every rank calls it."""
    with _without_ddp(model) as inner, unwatched():
        state = inner.state_dict(keep_vars=True)
    live = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    copies: dict[int, torch.Tensor] = {}  # so that tied parameters take memory once
    for key, value in list(state.items()):
        if isinstance(value, torch.Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.detach().clone() if id(value) in live else value.detach()
            state[key] = copies[id(value)]
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Loads what `full_state_dict()` or the unwrapped model gave. Every rank passes the same.

    If a key or a shape does not match, raises ValueError. No error leaves the model changed.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a state dict, not {type(state).__name__}")
    shapes = {name: parameter.shape for name, parameter in plain_parameters(model).items()}
    shapes |= {k: m.get_buffer(name).shape for k, (m, name) in plain_buffers(model).items()}
    # A module that writes or reads its own keys is left to judge them.
    custom = tuple(prefix for prefix, module in plain_modules(model) if _has_own_keys(module))
    problems = [f"{k!r} is missing" for k in shapes if k not in state and not k.startswith(custom)]
    for key, value in state.items():
        if key not in shapes:
            if not str(key).startswith(custom):
                problems.append(f"{key!r} is not in the model")
        elif not isinstance(value, torch.Tensor) or value.is_meta:
            problems.append(f"{key!r} is not a tensor with values")
        elif value.shape != shapes[key]:
            problems.append(f"{key!r} has shape {tuple(value.shape)}, not {tuple(shapes[key])}")
    _refuse(problems)
    with _without_ddp(model) as inner, restored_on_error([m for _, m in plain_modules(inner)]):
        try:
            missing, unexpected = inner.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise  # from the model's own code
            _refuse([line.strip().rstrip(".") for line in str(error).splitlines()[1:]])
            raise
        problems = [f"{key!r} is missing" for key in missing]
        _refuse(problems + [f"{key!r} is not in the model" for key in unexpected])


def _refuse(problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise ValueError(
            f"the state does not fit the model, and nothing was loaded: {'; '.join(problems[:10])}"
            f"{more}. It must have the keys and shapes of the unwrapped model."
        )


def _has_own_keys(module: nn.Module) -> bool:
    cls = type(module)
    return any(hook is not buffers.save_exact for hook in module._state_dict_hooks.values()) or any(
        getattr(cls, name) is not getattr(nn.Module, name)
        for name in ("get_extra_state", "_save_to_state_dict", "state_dict")
    )


@contextlib.contextmanager
def _without_ddp(model: nn.Module) -> Iterator[nn.Module]:
    """Unlike FSDP, DDP shows in the keys, as torch's does."""
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if isinstance(child, DDP)
    ]
    try:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper.module
        yield model.module if isinstance(model, DDP) else model
    finally:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper
