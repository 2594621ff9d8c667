"""The methods of a storage whose answer depends on the device."""

from __future__ import annotations

from typing import Any

import torch

from . import gpus, memory
from .gpus import CPU

_Storage: Any = torch._C.StorageBase


def new(kind: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    place = None if device is None else gpus.place_of(gpus.as_device(device))
    if place is None or place == CPU:
        return _Storage.__new__(kind, *args, **kwargs, **({"device": device} if device else {}))
    storage = _Storage.__new__(kind, *args, **kwargs)
    memory.tag_storage(storage, place)
    return storage


def device(storage: Any) -> torch.device:
    tag = memory.of_storage(storage)
    return gpus.device_at(tag.place) if tag else _Storage.device.__get__(storage)


def resize(storage: Any, size: int) -> Any:
    before, result = storage.nbytes(), _Storage.resize_(storage, size)
    if size != before and (tag := memory.of_storage(storage)):
        tag.resize(0)
        memory.tag_storage(storage, tag.place, tag.firm)  # new memory, which no stream has used
    return result
