"""What a `ProcessGroup` needs to hold the simulated backend."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._check.c10d_private import has_nccl
from .backend import ProcessGroupNCCL, gloo_of
from .communicator import Communicator

_c10d: Any = torch._C._distributed_c10d
_Kind = _c10d.ProcessGroup.BackendType
_CUDA = torch.device("cuda")

_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_communicators: weakref.WeakKeyDictionary[Any, Communicator] = weakref.WeakKeyDictionary()


def communicator(group: Any) -> Communicator:
    if group not in _communicators:
        gloo = gloo_of(group._get_backend(_CUDA))
        _communicators[group] = Communicator(gloo, group.get_group_store())
    return _communicators[group]


def splitting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`ProcessGroup.split_group`. In C++ it would make a plain gloo backend."""

    def split(parent: Any, ranks: list[int], **options: Any) -> Any:
        if not has_nccl(parent):
            return plain(parent, ranks, **options)
        _backends[parent].perform_nocolor_split(_CUDA)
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
            _backends[group] = getattr(backend, "wrapped_pg", backend)

    return register
