"""The default process group of a rank."""

from __future__ import annotations

import contextlib
import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from .._check import groups, jitter
from .._core import environment, torch_private
from .._core.messages import Closing, Connect, Start, Vote, Votes
from . import context

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist


@dataclass(frozen=True)
class Comms:
    """A rank's place in the default process group.

    Attributes:
        rank: This process's rank in the world.
        local_rank: Its rank among those of its node.
        world_size: The number of ranks.
        device: Where this rank's tensors belong: its GPU, or the CPU.
        backend: The name that the group was opened with.
        group: The default group, or None under `run(init=False)`.
        node: The index of its node, from 0.
    """

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    backend: str
    group: dist.ProcessGroup
    node: int = 0


_LONGEST_WAIT = 2_000_000  # seconds; torch's stores count milliseconds in 32 bits

# Held until the process ends: gloo's destructor waits out its event loop's 10 ms ticks.
_opened: list[Comms] = []
_jobs = itertools.count()
# A backend that was connected before the job came, by the settings that it was made with.
_connected: dict[object, Any] = {}


def device(start: Start) -> torch.device:
    import torch

    if start.device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", start.local_rank % torch.cuda.device_count())


def comms(start: Start, group: Any = None) -> Comms:
    size, place = start.world_size, device(start)
    return Comms(start.rank, start.local_rank, size, place, start.backend, group, start.node)


def connect(message: Connect) -> None:
    """Does the slow part of opening the group, while another job runs. torch is not told yet."""
    import torch.distributed

    dist: Any = torch.distributed
    environment.apply(message.process_env)
    timeout = _timeout(message.timeout)
    store = dist.FileStore(message.store, message.world_size)
    store.set_timeout(timeout)
    backend = dist.ProcessGroupGloo(store, message.rank, message.world_size, timeout=timeout)
    _connected[_gloo_settings(timeout)] = backend


def _timeout(test_timeout: float) -> timedelta:
    # The test's own timeout must come first: it has the better report.
    return timedelta(seconds=min(max(1800, 2 * test_timeout), _LONGEST_WAIT))


def _gloo_settings(timeout: timedelta) -> object:
    return timeout, frozenset((name, os.environ[name]) for name in os.environ if "GLOO" in name)


def _take_connected(timeout: timedelta) -> Any:
    """The backend that was connected early, if every rank has come to open the group with it.

    Waiting for their votes keeps opening the group the barrier that it is in torch.
    """
    if not _connected:
        return None
    rank = context.require("the process group")
    settings, backend = _connected.popitem()
    fits = settings == _gloo_settings(timeout) and rank.start.backend == "gloo"
    votes = rank.ask(Vote("connected" if fits else "unfit"), Votes).values
    return backend if set(votes) == {"connected"} else None


def open_default() -> Comms:
    import torch
    import torch.distributed as dist

    start = context.require("the process group").start
    if _is_open():
        return _opened[-1]
    place = device(start)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    if not dist.is_initialized():
        timeout = _timeout(start.timeout)
        early = _take_connected(timeout)
        connected = torch_private.using_gloo_backend(early) if early else contextlib.nullcontext()
        with connected, groups.opened_by_harness():
            dist.init_process_group(
                start.backend,
                store=_store(start, timeout),
                rank=start.rank,
                world_size=start.world_size,
                timeout=timeout,
            )
    group = dist.group.WORLD
    assert group is not None
    _opened.append(comms(start, group))
    jitter.at_start()  # opening the group lined the ranks up again
    return _opened[-1]


def await_gpu() -> None:
    """A kernel's error is raised by a later call, and the test may have made its last."""
    import torch

    __tracebackhide__ = True
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _store(start: Start, timeout: timedelta) -> Any:
    import torch.distributed

    dist: Any = torch.distributed  # its stores are missing from its type stubs
    name = f"store-{len(_opened)}"
    if start.store:
        shared = dist.TCPStore(start.store.host, start.store.port, timeout=timeout)
        return dist.PrefixStore(f"{start.store.prefix}/{name}", shared)
    # Beside the job's directory, not in it: reused ranks keep their group.
    store = dist.FileStore(f"{os.path.dirname(start.directory)}/{name}", start.world_size)
    store.set_timeout(timeout)
    return store


def _is_open() -> bool:
    import torch.distributed as dist

    return bool(_opened) and dist.group.WORLD is _opened[-1].group


def renew() -> None:
    """Makes a kept group look new to the next job: no keys in its store, and no group made yet."""
    torch_private.renew_world(f"job-{next(_jobs)}")


def is_as_opened() -> bool:
    """No group was leaked, and ours was not closed."""
    found = torch_private.open_groups()
    return len(found) == len(_opened) <= 1 and (not found or _is_open())


def close() -> None:
    import torch.distributed as dist

    if _is_open():
        context.require("the exit").send(Closing())
        with contextlib.suppress(ValueError):  # the test destroyed it by its handle
            dist.destroy_process_group()
