"""The tag that puts a storage on a GPU, and the count of each GPU's memory.

The tag is on the storage, so views share it. A storage with no tag is plain CPU memory.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import torch

from . import gpus
from .gpus import CPU

_BLOCK = 512  # the caching allocator rounds up to this
_storage = torch._C.TensorBase.untyped_storage


@dataclass
class _Count:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        if amount < 0:
            self.freed -= amount
        else:
            self.allocated += amount
            if self.current > self.peak:
                self.peak = self.current


_bytes: dict[int, _Count] = collections.defaultdict(_Count)


class Memory:
    """Where a storage is. With `CPU` as its place, it is pinned or a guess.

    C++ asks for CPU tensors where it means "beside this one". The place of those is a guess: it is
    not `firm`, and raises no alarm.
    """

    __slots__ = ("__weakref__", "_count", "firm", "place", "recent", "seen", "size")

    def __init__(self, place: int, firm: bool) -> None:
        self.place, self.firm, self.size = place, firm, 0
        self._count = _bytes[place]
        self.recent: Any = None  # the stream and the epoch of the last access
        self.seen: dict[Any, bool] = {}  # whether each part that was used then was written

    def resize(self, nbytes: int) -> None:
        size = -(-nbytes // _BLOCK) * _BLOCK
        self._count.add(size - self.size)
        self.size = size

    def __del__(self) -> None:
        self._count.add(-self.size)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of a storage is tagged by whatever makes it


def tag_storage(storage: Any, place: int, firm: bool = True, counted: bool = True) -> Memory:
    storage._simulated = tagged = Memory(place, firm)
    if counted:
        tagged.resize(storage.nbytes())
    return tagged


def of_storage(storage: Any) -> Memory | None:
    return getattr(storage, "_simulated", None)


def of(tensor: torch.Tensor) -> Memory | None:
    """A tensor's tag. Call this with `__torch_function__` off."""
    try:
        return getattr(_storage(tensor), "_simulated", None)
    except RuntimeError:
        return next((of(part) for part in _parts(tensor)), None)


def tag(tensor: torch.Tensor, place: int, firm: bool = True) -> Memory | None:
    """Gives a tensor a place, unless it has one. Call this with `__torch_function__` off."""
    try:
        storage = _storage(tensor)
    except RuntimeError:
        return next(iter([tag(part, place, firm) for part in _parts(tensor)]), None)
    return getattr(storage, "_simulated", None) or tag_storage(storage, place, firm)


def _parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors inside one that has no storage of its own."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        if tensor.layout == torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def place(tensor: torch.Tensor) -> int:
    """Where a tensor is. A subclass that wraps others is where they are."""
    with torch._C.DisableTorchFunction():
        found = of(tensor)
        if found is None and hasattr(type(tensor), "__tensor_flatten__"):
            names = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
            inner = (getattr(tensor, name) for name in names)
            return next((place(each) for each in inner if isinstance(each, torch.Tensor)), CPU)
    return CPU if found is None else found.place


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_in_use() -> bool:
    """Whether anything is on a GPU."""
    return any(count.current for place, count in list(_bytes.items()) if place != CPU)


def statistics(index: int) -> dict[str, Any]:
    """In the caching allocator's terms. Nothing is cached, so what is reserved is allocated."""
    used, none = vars(_bytes[index]), vars(_Count())
    found: dict[str, Any] = dict.fromkeys(("num_alloc_retries", "num_ooms"), 0)
    found |= dict.fromkeys(("oversize_allocations", "oversize_segments"), none)
    for name in ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes"):
        found[name] = {"all": dict(used), "large_pool": dict(used), "small_pool": none}
    for name in ("inactive_split_bytes", "allocation", "active", "segment", "inactive_split"):
        found[name] = dict.fromkeys(("all", "large_pool", "small_pool"), none)
    return found


def reset_peak(index: int) -> None:
    _bytes[index].peak = _bytes[index].current


def reset_totals(index: int) -> None:
    _bytes[index].allocated = _bytes[index].freed = 0


def free_and_total(index: int) -> tuple[int, int]:
    return gpus.TOTAL_MEMORY - _bytes[gpus.existing(index)].current, gpus.TOTAL_MEMORY
