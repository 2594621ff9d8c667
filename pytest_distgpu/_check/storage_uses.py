"""The accesses of calls in flight, by storage, for memory that no simulated GPU keeps track of."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from . import c10d_private
from .regions import Region, overlap
from .stream_order import Clock

Label = TypeVar("Label")

# Forgetting an access can only hide a race.
_FOR_A_STORAGE = 256
_FOR_A_STREAM = 4096


@dataclass(eq=False, slots=True)
class Use(Generic[Label]):
    """One access of a call that the host has not waited for."""

    stream: int
    tick: int
    region: Region
    writes: bool
    holder: int | None  # the id of the call's tensor, if only that keeps the memory alive
    label: Label


class StorageUses(Generic[Label]):
    """Holds the uses of each storage until the host has waited for them, or it is freed."""

    def __init__(self) -> None:
        self.busy: dict[int, tuple[weakref.ref[Any], list[Use[Label]]]] = {}  # by storage id
        self._by_stream: dict[int, deque[tuple[int, Use[Label]]]] = defaultdict(deque)
        self._lock = threading.RLock()

    def add(self, storage: Any, use: Use[Label]) -> None:
        key = c10d_private.id_of_storage(storage)
        with self._lock:
            if key not in self.busy:
                self.busy[key] = weakref.ref(storage, lambda _: self.busy.pop(key, None)), []
            uses, queue = self.busy[key][1], self._by_stream[use.stream]
            uses.append(use)
            del uses[:-_FOR_A_STORAGE]
            queue.append((key, use))
            if len(queue) > _FOR_A_STREAM:
                self._remove(*queue.popleft())

    def of(self, storage: Any) -> list[Use[Label]]:
        found = self.busy.get(c10d_private.id_of_storage(storage))
        return found[1][:] if found else []

    def racing(
        self, storage: Any, region: Region, writes: bool, follows: Callable[[Use[Label]], bool]
    ) -> Use[Label] | None:
        """The latest use that an access races with. `follows` says if it comes after a use."""
        for use in reversed(self.of(storage)):
            if (writes or use.writes) and not follows(use) and overlap(region, use.region):
                return use
        return None

    def drop(self, event: Clock) -> None:
        """Forgets the uses before an event that the host has waited for."""
        with self._lock:
            for stream, tick in event.items():
                queue = self._by_stream.get(stream)
                while queue and queue[0][1].tick <= tick:
                    self._remove(*queue.popleft())

    def drop_if(self, has_ended: Callable[[Label], bool]) -> None:
        with self._lock:
            for key, (_, uses) in list(self.busy.items()):
                for use in [use for use in uses if has_ended(use.label)]:
                    self._remove(key, use)

    def clear(self) -> None:
        self._lock = threading.RLock()  # in a fork, another thread may have held it
        self.busy.clear()
        self._by_stream.clear()

    def _remove(self, key: int, use: Use[Label]) -> None:
        if (found := self.busy.get(key)) and use in found[1]:
            found[1].remove(use)
            if not found[1]:
                self.busy.pop(key, None)
