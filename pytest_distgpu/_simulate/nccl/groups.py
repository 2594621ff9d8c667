"""The backend that torch makes for "nccl", and what a `ProcessGroup` needs to hold one."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from . import handles
from .communicator import Communicator

_c10d: Any = torch._C._distributed_c10d
_Kind = _c10d.ProcessGroup.BackendType
_CUDA = torch.device("cuda")

_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_communicators: weakref.WeakKeyDictionary[Any, Communicator] = weakref.WeakKeyDictionary()


class ProcessGroupNCCL(_c10d.ProcessGroupGloo):  # type: ignore[misc]
    """A gloo backend that answers to NCCL's name. Its options change nothing but the timeout."""

    supports_coalescing = supports_splitting = True
    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()
            self._timeout = _c10d._DEFAULT_PG_TIMEOUT

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        super().__init__(store, rank, size, (options or self.Options())._timeout)

    @property
    def options(self) -> Options:
        options = self.Options()
        options._timeout = super().options._timeout
        return options

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name

    def _do_nothing(self, *device: torch.device) -> None:
        pass

    eager_connect_single_device = perform_nocolor_split = _group_start = _group_end = _do_nothing


def has_nccl(group: Any) -> bool:
    return bool(group._get_backend_name() == "nccl")


def communicator(group: Any) -> Communicator:
    if group not in _communicators:
        backend = group._get_backend(_CUDA)
        gloo = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
        _communicators[group] = Communicator(gloo, group.get_group_store())
    return _communicators[group]


def splitting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`ProcessGroup.split_group`. In C++ it would make a plain gloo backend."""

    def split(parent: Any, ranks: list[int], **options: Any) -> Any:
        if not has_nccl(parent):
            return plain(parent, ranks, **options)
        if parent.rank() not in ranks:
            return None
        name, rank = options["group_name"], ranks.index(parent.rank())
        store = _c10d.PrefixStore(f"{name}/{ranks}/", parent.get_group_store())
        group = _c10d.ProcessGroup(store, rank, len(ranks))
        group._set_default_backend(_Kind.NCCL)
        for device in options.get("device_types") or parent._device_types:
            place = _c10d.PrefixStore(f"{device.type}/", store), rank, len(ranks)
            if device.type == "cuda":
                kind, backend = _Kind.NCCL, ProcessGroupNCCL(*place)
            else:
                kind, backend = _Kind.GLOO, _c10d.ProcessGroupGloo(*place)
            backend._set_default_timeout(options["timeout"])
            group._register_backend(device, kind, backend)
        group._set_group_name(name)
        group._set_group_desc(options.get("group_desc") or f"{parent.group_desc}:split")
        return group

    return split


def registering(plain: Callable[..., None]) -> Callable[..., None]:
    """`ProcessGroup._register_backend`. C++ would not keep the Python half of our backend alive."""

    def register(group: Any, device: Any, kind: Any, backend: Any = None) -> None:
        plain(group, device, kind, backend)
        if kind == _Kind.NCCL:
            _backends[group] = backend

    return register


def start_coalescing(plain: Callable[..., None]) -> Callable[..., None]:
    def start(group: Any, device: torch.device) -> None:
        if has_nccl(group) and device.type == "cuda":
            communicator(group).batch = []
        else:
            plain(group, device)

    return start


def end_coalescing(plain: Callable[..., Any]) -> Callable[..., Any]:
    def end(group: Any, device: torch.device) -> Any:
        if not has_nccl(group) or device.type != "cuda":
            return plain(group, device)
        own = communicator(group)
        started, own.batch = own.batch, None
        return handles.Batch(started or [])

    return end
