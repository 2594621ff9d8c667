"""Names a rank's process groups, so that each has the same name on all of its members."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

from .._core import torch_private
from . import c10d_private, jitter, stand_in_order, terms


@dataclass(frozen=True)
class Group:
    """A process group whose members are all ranks of the test."""

    group: Any
    name: str
    members: tuple[int, ...]
    backends: frozenset[str]
    by_name: bool  # `new_group()` was given a backend, which it would have on GPUs too
    left_open: bool  # the test named no backend, for it or for the default group
    made_for: terms.Terms | None  # None for the harness's own, which is as new for each job

    @property
    def gpu_apart(self) -> bool:
        """Whether GPU tensors go to a backend of their own, with its own order of calls."""
        return self.backends != {"gloo"}

    @property
    def is_meant_for_nccl(self) -> bool:
        """Whether its gloo is there only because we chose it, in a test that is meant for NCCL."""
        return self.left_open and terms.current.stands_for_nccl and "gloo" in self.backends

    @property
    def stands_in(self) -> bool:
        """Whether its calls on gloo are judged by NCCL's rules."""
        if terms.current.strict and not self.gpu_apart and not self.by_name:
            return True
        return self.is_meant_for_nccl and not terms.current.opted_out

    @property
    def is_inherited(self) -> bool:
        """Whether an earlier job made it, and may have connected it."""
        return self.made_for is not None and self.made_for is not terms.current


known: dict[int, Group] = {}  # by the id of torch's object
_worlds = 0
_made: Counter[tuple[int, ...]] = Counter()
_harness_opens = False


@functools.cache
def watch() -> None:
    torch_private.watch_groups(_added, _removed)


@contextlib.contextmanager
def opened_by_harness() -> Iterator[None]:
    """Within this, the default group is opened with a backend of our choice, not the test's."""
    global _harness_opens
    _harness_opens = True
    try:
        yield
    finally:
        _harness_opens = False


def name_afresh() -> None:
    """Forgets earlier default groups, since the members of the next may have had different ones."""
    global _worlds
    _worlds = 0
    known.clear()


def world() -> Group | None:
    return known.get(id(sys.modules["torch.distributed"].group.WORLD))


def _removed(group: Any) -> None:
    if info := known.pop(id(group), None):
        stand_in_order.forget(info.name)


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
    if dist.get_world_size() != terms.current.world_size or "fake" in config:
        return
    if group is dist.group.WORLD:
        _worlds += 1
        _made.clear()
    if dist.get_rank() == terms.current.rank:
        # Members create groups in the same order, so this names a group alike on all of them.
        # torch's own names repeat after destroy_process_group().
        members = tuple(sorted(ranks, key=ranks.__getitem__))
        _made[members] += 1
        backends = frozenset(pair.rpartition(":")[2] for pair in config.split(","))
        by_name = c10d_private.names_a_backend(frame for frame, _ in walk_stack(sys._getframe()))
        if group is dist.group.WORLD:
            # Given no backend, torch takes the machine's. With GPUs, its gloo is real.
            undefined = dist.get_backend(group) == dist.Backend.UNDEFINED
            left_open = _harness_opens or (undefined and backends == {"gloo"})
        else:
            parent = world()
            left_open = parent is not None and parent.left_open and not by_name
        known[id(group)] = Group(
            group,
            f"{_worlds}:{','.join(map(str, members))}#{_made[members]}",
            members,
            backends,
            by_name,
            left_open,
            None if _harness_opens else terms.current,
        )
    jitter.around_call()  # connecting lined the ranks up


def timeouts() -> tuple[tuple[str, float], ...]:
    """The seconds after which each group gives up on a call, by name."""
    found = ((info.name, torch_private.group_timeout(info.group)) for info in [*known.values()])
    return tuple((name, seconds) for name, seconds in found if seconds is not None)
