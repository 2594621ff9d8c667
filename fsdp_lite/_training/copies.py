"""Notices a write to a copy of a parameter, where plain torch would have given an alias.

Such copies are the values of `state_dict()`, the tensors of `summon_full_params` once it has ended,
and the `value` of `p.data = value`. A write to one cannot reach the shards, so it is an error.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

_summoned: Any = WeakIdKeyDictionary()  # the name of each parameter that a summons has made


class _Copy(NamedTuple):
    name: str
    counter: torch.Tensor  # it shares the copy's version counter, but not its memory
    version: int
    memory: weakref.ref[torch.UntypedStorage]


class Copies:
    """Those of one flat's parameters."""

    def __init__(self) -> None:
        self._watched: list[_Copy] = []

    def watch(self, name: str, copy: torch.Tensor) -> None:
        if not copy.is_inference():  # which counts no versions
            counter = copy.detach()
            counter.data = counter.new_empty(0)
            memory = weakref.ref(copy.untyped_storage())
            self._watched.append(_Copy(name, counter, counter._version, memory))

    def forgive(self, name: str) -> None:
        """The parameter gets new values, which would have replaced those of the write."""
        self._watched = [
            copy._replace(version=copy.counter._version) if copy.name == name else copy
            for copy in self._watched
        ]

    def require_unwritten(self) -> None:
        if not self._watched:
            return
        written = [copy.name for copy in self._watched if copy.counter._version != copy.version]
        self._watched = [c for c in self._watched if c.memory() is not None and not written]
        if written:
            raise RuntimeError(
                f"a copy of {written[0]!r} was changed in place, and the model was not. Under "
                "FSDP, the values of state_dict() are copies, as are the tensors of "
                "summon_full_params() after its end, and `value` after `p.data = value`. Write to "
                "the parameter itself or inside FSDP.summon_full_params(model), or load the state "
                "back. For a copy of your own, use full_state_dict() or clone()."
            )


def note_summoned(name: str, parameter: torch.Tensor) -> None:
    _summoned[parameter] = name


def require_no_summoned(optimizer: Optimizer) -> None:
    """Backward gives such a parameter no gradient, so the optimizer would skip it in silence."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _summoned:
                raise RuntimeError(
                    f"this optimizer holds a copy of {_summoned[parameter]!r}, which was taken "
                    "inside summon_full_params() or apply(). Collect its parameters outside those."
                )
