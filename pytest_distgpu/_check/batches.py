"""One handle for a whole batch, as NCCL gives, where gloo stands in for it or simulates it.

`batch_isend_irecv()` returns a handle for each message, unless the backend says that it can
coalesce calls. So such a gloo backend says that it can, and `handles.py` gathers the calls.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from . import c10d_private, groups, terms
from .patches import Patches


def install(patches: Patches) -> None:
    import torch.distributed as dist

    patches.add(dist.ProcessGroupGloo, "supports_coalescing", property(_stands_in))


def _stands_in(backend: Any) -> bool:
    import torch

    standing = (info for info in list(groups.known.values()) if info.stands_in)
    return any(info.group._get_backend(torch.device("cpu")) is backend for info in standing)


def are_ours(group: Any, device: Any) -> bool:
    """Whether the batches of a group on a device are for us to gather."""
    if terms.gpus_are_simulated and device.type == "cuda" and c10d_private.has_nccl(group):
        return True
    info = groups.known.get(id(group))
    return info is not None and info.stands_in and (device.type == "cpu" or not info.gpu_apart)


def one_handle(handles: Sequence[Any]) -> Any:
    """A `Work` that stands for all of these."""
    return _batch_class()(handles)


@functools.cache
def _batch_class() -> Any:
    import torch
    import torch.distributed as dist

    class Batch(dist.Work):
        def __init__(self, handles: Sequence[Any]) -> None:
            super().__init__()
            self._handles = [handle for handle in handles if handle is not None]

        def wait(self, *limit: Any, **named_limit: Any) -> bool:
            __tracebackhide__ = True
            for handle in self._handles:
                handle.wait(*limit, **named_limit)
            return True

        def is_completed(self) -> bool:
            return all(handle.is_completed() for handle in self._handles)

        def get_future(self) -> Any:
            return torch.futures.collect_all([handle.get_future() for handle in self._handles])

    return Batch
