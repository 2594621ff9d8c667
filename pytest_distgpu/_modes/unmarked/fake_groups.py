"""Process groups that wait for no peers, for the pytest process. They rest on private names."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import pytest

from ..._core.shapes import parameters, unknown_torch

_PACKAGE = __name__.partition(".")[0] + "."


def _fill(objects: list[object] | None, value: object) -> None:
    if objects:
        objects[:] = [value] * len(objects)


# A fake group leaves receive buffers as they are, and these would unpickle that memory.
# Each is given the call's first two arguments.
_OBJECT_CALLS: dict[str, Callable[[Any, Any], object]] = {
    "all_gather_object": _fill,
    "gather_object": lambda own, objects: _fill(objects, own),
    "scatter_object_list": lambda objects, parts: _fill(objects, parts[0] if parts else None),
    "broadcast_object_list": lambda objects, source: None,
    "recv_object_list": lambda objects, source: source,
}


def fake_the_groups(world_size: int, on_open: Callable[[], None]) -> Callable[[], None]:
    """Groups that this process opens, as rank 0, wait for no peers. Returns a way to undo it.

    Where they can, the patches lie below the public functions, whose names a module may have
    imported already. They do nothing in a fork.
    """
    import torch.distributed

    dist: Any = torch.distributed
    c10d = dist.distributed_c10d
    helper: Any = getattr(c10d, "_new_process_group_helper", None)
    missing = [name for name in ("rendezvous", "_world") if not hasattr(c10d, name)]
    if "backend" not in parameters(helper):
        missing.append("_new_process_group_helper(backend)")
    if missing:
        raise unknown_torch("--distgpu-unmarked", missing, "under torchrun")
    pid, rendezvous, open_store = os.getpid(), c10d.rendezvous, dist.TCPStore.__init__

    def meet(url: str, rank: int = -1, size: int = -1, **options: Any) -> Any:
        if os.getpid() != pid:
            return rendezvous(url, rank, size, **options)
        return iter([(dist.HashStore(), max(rank, 0), size if size > 0 else world_size)])

    def new_group(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != pid:
            return helper(*args, **kwargs)
        on_open()
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        call = inspect.signature(helper).bind(*args, **kwargs)
        backend = call.arguments["backend"]
        call.arguments.update(backend=dist.Backend("fake"), backend_options=None, device_id=None)
        group, store = helper(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:  # a skip condition may ask for the backend
            c10d._world.pg_map[group] = backend, store
        return group, store

    def new_store(self: Any, *args: Any, **kwargs: Any) -> None:
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith(_PACKAGE)
        if os.getpid() == pid and not ours:
            args = args[:5]  # the sixth is wait_for_workers
            kwargs["wait_for_workers"] = False
        open_store(self, *args, **kwargs)

    def without_peers(real: Callable[..., Any], fill: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def exchange(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if os.getpid() != pid:
                return real(*args, **kwargs)
            call = inspect.signature(real).bind(*args, **kwargs)
            call.apply_defaults()
            return fill(*call.args[:2])

        return exchange

    patch = pytest.MonkeyPatch()
    for name, fill in _OBJECT_CALLS.items():
        if hasattr(dist, name):
            patch.setattr(dist, name, without_peers(getattr(dist, name), fill))
    patch.setattr(c10d, "rendezvous", meet)
    patch.setattr(c10d, "_new_process_group_helper", new_group)
    patch.setattr(dist.TCPStore, "__init__", new_store)
    return patch.undo
