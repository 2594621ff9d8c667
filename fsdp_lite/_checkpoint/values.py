"""State that is not a tensor, such as hyperparameters, stored as DCP stores it."""

from __future__ import annotations

import io
from typing import Any

import torch

from .pieces import Key, dotted


def _plain(value: Any) -> Any:
    # A schedule written with numpy leaves its scalars in the groups.
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    if type(value) is dict:
        return {name: _plain(item) for name, item in value.items()}
    return value


def encode(key: Key, value: Any) -> bytes:
    stream = io.BytesIO()
    try:
        torch.save(_plain(value), stream)
        decode(stream.getvalue())  # better refused now than when it is needed
    except Exception as error:
        raise TypeError(
            f"Cannot save {dotted(key)}: its {type(value).__name__} would not load without "
            "running code. Use tensors, numbers, strings, lists and dicts, or allow the class "
            "with torch.serialization.add_safe_globals."
        ) from error
    return stream.getvalue()


def decode(raw: bytes) -> Any:
    return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
