"""Names a rank's process groups, so that each has the same name on all of its members."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

from .._core import torch_private
from . import c10d_private, jitter


@dataclass(frozen=True)
class Group:
    """A process group whose members are all ranks of the test."""

    group: Any
    name: str
    members: tuple[int, ...]
    backends: frozenset[str]
    may_stand_in: bool  # it is gloo where a run on GPUs would have NCCL

    @property
    def gpu_apart(self) -> bool:
        """Whether GPU tensors go to a backend of their own, with its own order of calls."""
        return self.backends != {"gloo"}


place = (0, 1)  # the rank, and the size of the test's world
known: dict[int, Group] = {}  # by the id of torch's object
_worlds = 0
_made: Counter[tuple[int, ...]] = Counter()


@functools.cache
def watch() -> None:
    torch_private.watch_groups(_added, _removed)


def world() -> Group | None:
    return known.get(id(sys.modules["torch.distributed"].group.WORLD))


def _removed(group: Any) -> None:
    known.pop(id(group), None)


def _added(group: Any, ranks: dict[int, int]) -> None:
    # A group that torch knows only in part is left unnamed, and so unchecked.
    with contextlib.suppress(AssertionError, KeyError, TypeError, ValueError):
        _name(group, ranks)


def _name(group: Any, ranks: dict[int, int]) -> None:
    global _worlds
    import torch.distributed as dist

    if not isinstance(group, dist.ProcessGroup) or not dist.is_initialized():
        return
    config = str(dist.get_backend_config(group))
    if dist.get_world_size() != place[1] or "fake" in config:
        return
    if group is dist.group.WORLD:
        _worlds += 1
        _made.clear()
    if dist.get_rank() == place[0]:
        # Members create groups in the same order, so this names a group alike on all of them.
        # torch's own names repeat after destroy_process_group().
        members = tuple(sorted(ranks, key=ranks.__getitem__))
        _made[members] += 1
        name = f"{_worlds}:{','.join(map(str, members))}#{_made[members]}"
        backends = frozenset(pair.rpartition(":")[2] for pair in config.split(","))
        # One that asks for gloo by name would have it on GPUs too.
        chosen = c10d_private.names_a_backend(frame for frame, _ in walk_stack(sys._getframe()))
        known[id(group)] = Group(
            group, name, members, backends, backends == {"gloo"} and not chosen
        )
    jitter.around_call()  # connecting lined the ranks up


def timeouts() -> tuple[tuple[str, float], ...]:
    """The seconds after which each group gives up on a call, by name."""
    found = ((info.name, torch_private.group_timeout(info.group)) for info in [*known.values()])
    return tuple((name, seconds) for name, seconds in found if seconds is not None)
