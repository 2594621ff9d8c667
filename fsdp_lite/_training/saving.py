"""Keeps weights out of what autograd saves, so that their buffer is freed after forward."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, cast

import torch

from . import engine
from .backward import Origin
from .tape import Visit


class _WeightView(NamedTuple):
    origin: Origin
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Saver:
    """Saves a view of a watched buffer as a note of where it lies."""

    def __init__(self) -> None:
        self._watched: list[tuple[range, torch.dtype, Origin]] = []

    def watch(self, origin: Origin) -> None:
        buffer = origin.visit.fetch()
        start = buffer.data_ptr()
        self._watched.append((range(start, start + buffer.nbytes), buffer.dtype, origin))

    def hooks(self) -> contextlib.AbstractContextManager[Any]:
        outer = engine.active_pack_hook()
        if outer is not None and not isinstance(getattr(outer, "__self__", None), Saver):
            return contextlib.nullcontext()  # a checkpoint: ours would make it save everything
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: torch.Tensor) -> object:
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
            address = tensor.data_ptr()
            for addresses, dtype, origin in self._watched:
                if address in addresses and tensor.dtype == dtype and not tensor.is_conj():
                    offset = int(tensor.storage_offset())
                    return _WeightView(origin, tensor.shape, tensor.stride(), offset)
        return tensor.detach(), tensor._version


def _unpack(saved: Any) -> torch.Tensor:
    if type(saved) is _WeightView:
        visit: Visit = saved.origin.visit
        visit.require_unchanged(visit.flat.index_at(saved.offset))
        saved.origin.reach()
        return visit.fetch().as_strided(saved.shape, saved.strides, saved.offset)
    tensor, version = cast("tuple[torch.Tensor, int]", saved)
    if tensor._version != version:  # autograd leaves this check to whoever sets hooks
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version "
            f"{tensor._version}, and was saved at version {version}."
        )
    return tensor
