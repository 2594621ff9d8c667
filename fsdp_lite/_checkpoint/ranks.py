"""Keeps the ranks in step, so that an error on one is raised on all and none is left waiting."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import nn

from .._collectives import all_gather_objects
from .._training import DDP
from .._training.slots import flats_of

T = TypeVar("T")


class Ranks:
    """Those that train the model: for one with no wrapper, all, or this process if it is alone."""

    def __init__(self, model: object) -> None:
        self._groups = _groups_of(model)
        self.rank, self.size = 0, 1
        for group in self._groups:
            self.rank += self.size * group.rank()
            self.size *= group.size()
        self.job_size = dist.get_world_size() if self._groups else 1
        self.members = self.gather(dist.get_rank) if self._groups else [0]  # their global ranks

    def together(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`, once it has succeeded on every rank."""
        kept: list[T] = []
        self.gather(lambda: kept.append(work()))
        return kept[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If one raised, all raise the first such rank's error."""
        if self.size == 1:
            return [work()]
        own_error = None
        try:
            message = pickle.dumps((None, work()))
        except Exception as error:
            own_error, message = error, pickle.dumps((_portable(error), None))
        messages = [message]
        for group in self._groups:
            messages = [m for of_rank in all_gather_objects(messages, group) for m in of_rank]
        outcomes = [pickle.loads(m) for m in messages]
        failed = [rank for rank, (problem, _) in enumerate(outcomes) if problem]
        if not failed:
            return [result for _, result in outcomes]
        kind, text, number = outcomes[failed[0]][0]
        if len(failed) < self.size:
            text = f"{text} (on rank {failed[0]})"
        raise (kind(text) if number is None else kind(number, text)) from own_error


def _groups_of(model: object) -> list[dist.ProcessGroup]:
    """One group, or for HYBRID_SHARD on some of the ranks, the two that span them."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    used = [flat.groups for flat in flats_of(modules)]
    used += [module._groups for module in modules if isinstance(module, DDP)]
    widest = max(used, key=lambda groups: groups.size, default=None)
    if widest is not None and widest.size < dist.get_world_size():
        return widest.both
    assert dist.group.WORLD is not None
    return [dist.group.WORLD]


def _portable(error: Exception) -> tuple[type[Exception], str, int | None]:
    kind = type(error)
    if isinstance(error, OSError) and kind.__module__ == "builtins":
        if error.errno is None:
            return kind, str(error), None
        return kind, str(error).removeprefix(f"[Errno {error.errno}] "), error.errno
    if kind in (ValueError, TypeError, RuntimeError):
        return kind, str(error), None
    return RuntimeError, f"{kind.__name__}: {error}", None
