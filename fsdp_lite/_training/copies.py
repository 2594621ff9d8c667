"""Notices a write to a copy of a parameter, where plain torch would have given an alias.

Such copies are the values of `state_dict()`, the tensors of `summon_full_params` once it has ended,
the array of `numpy()`, and a plain `value` in `p.data = value` or `p.grad = value`. A write to one
cannot reach the shards, so it is an error.

Its version counter shows most writes at no cost. Those through `.data` or numpy show only in a
checksum, which is taken again when the program drops the copy, and now and then until it does.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._checksum import checksum
from .groups import require
from .guards import unguarded

_summoned: Any = WeakIdKeyDictionary()  # the name of each parameter that a summons has made
_owners: Any = WeakIdKeyDictionary()  # of the memory of each storage that lend() has made
_watches = ContextVar("watches", default=True)


def lend(owner: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, so that we can still read it when that is dropped.

    A slice of a storage is such a one: see THPStorage_get in torch/csrc/Storage.cpp.
    """
    if not (owner.numel() and _watches.get()):
        return owner
    storage = owner.untyped_storage()[:]
    _owners[storage] = owner
    return owner.new_empty(0).set_(storage, 0, owner.shape, owner.stride())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Copies that are made inside are the program's to change."""
    token = _watches.set(False)
    try:
        yield
    finally:
        _watches.reset(token)


class WatchedCopy:
    """Keeps a copy's memory no longer than the program does."""

    def __init__(self, name: str, copy: torch.Tensor) -> None:
        self.name = name
        self.storage = weakref.ref(storage := copy.untyped_storage())
        self._counter = copy.detach()  # it shares the copy's version counter, but not its memory
        self._counter.data = copy.new_empty(0)
        owner = _owners.get(storage)
        self._memory: torch.Tensor | None = copy.data if owner is None else owner
        self._drop = weakref.finalize(copy if owner is None else storage, self.on_drop)
        self._drop.atexit = False
        self.forgive()

    def forgive(self) -> None:
        self._version = self._counter._version
        self._checksum = None if self._memory is None else checksum(self._memory)
        self._has_changed: torch.Tensor | None = None
        self._looks = 0

    def on_drop(self) -> None:
        self._compare()
        self._memory = None

    def close(self) -> None:
        self._drop.detach()

    def require_unwritten(self, thoroughly: bool) -> None:
        if self._counter._version != self._version:
            raise RuntimeError(_was_changed(self.name))
        self._looks += 1
        if thoroughly or self._looks.bit_count() == 1:  # ever more rarely, if the copy is kept
            self._compare()
        has_changed, self._has_changed = self._has_changed, None
        if has_changed is not None:
            require(~has_changed, _was_changed(self.name), waits=thoroughly)

    def _compare(self) -> None:
        if self._memory is not None and self._checksum is not None:
            self._has_changed = checksum(self._memory).ne(self._checksum)


class Copies:
    """Those of one flat's parameters, or of one other sharded tensor."""

    def __init__(self) -> None:
        self._watched: list[WatchedCopy] = []

    def watch(self, name: str, copy: torch.Tensor) -> None:
        with unguarded():
            # An inference tensor counts no versions.
            if _watches.get() and copy.layout is torch.strided and not copy.is_inference():
                self._watched.append(WatchedCopy(name, copy))

    def forgive(self, name: str) -> None:
        """The parameter gets new values, which would have replaced those of the write."""
        for copy in self._watched:
            if copy.name == name:
                copy.forgive()

    def require_unwritten(self, *, thoroughly: bool) -> None:
        """`thoroughly` reads every copy, and makes the host wait for the device."""
        if not self._watched:
            return
        # Noted first, since a copy may be dropped, and compared, at any moment.
        kept = [copy for copy in self._watched if copy.storage() is not None]
        watched, self._watched = self._watched, []
        try:
            for copy in watched:
                copy.require_unwritten(thoroughly)
        except RuntimeError:
            for copy in watched:
                copy.close()
            raise
        self._watched = kept


def _was_changed(name: str) -> str:
    return (
        f"a copy of {name!r} was changed in place, and the model was not. Write to the tensor "
        "itself or inside FSDP.summon_full_params(model), or load the state back. For a copy of "
        "your own, use full_state_dict() or clone(). Under FSDP, the values of state_dict() are "
        "copies, as are arrays from numpy(), the tensors of summon_full_params() after its end, "
        "and `value` after `p.data = value` or `p.grad = value`."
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
