"""Finds two accesses to the same bytes, one of them a write, that nothing puts in order.

A *stream* runs its work in the order given: a CUDA stream, or a process group's queue of calls.
Any hashable value names one. `HOST` is the program itself, and work on every other stream starts
after all that the host has done or waited for. An *event* stands for the work that a stream had
been given when the event was recorded. The order is kept as vector clocks.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from .regions import Region, overlap

Stream = Hashable
Event = Mapping[Stream, int]  # for each stream, how many of its steps come before
HOST: Stream = "host"

Label = TypeVar("Label")

_REMEMBERED = 256  # accesses of one storage; forgetting one can only hide a race


class _Access(NamedTuple):
    stream: Stream
    region: Region
    writes: bool


class Order(Generic[Label]):
    """The happens-before order of one process's streams, and the accesses still in flight.

    Each access has a label of the caller's choice, which comes back when a later one races with it.
    """

    def __init__(self) -> None:
        self._clocks: dict[Stream, dict[Stream, int]] = defaultdict(dict)
        self._accesses: WeakKeyDictionary[object, dict[_Access, tuple[int, Label]]]
        self._accesses = WeakKeyDictionary()
        self._lock = threading.RLock()

    def record(self, stream: Stream) -> Event:
        """An event that follows all the work given to `stream` so far."""
        with self._lock:
            return dict(self._clocks[stream])

    def wait(self, stream: Stream, event: Event) -> None:
        """Later work on `stream` follows `event`. If the host waits, all later work does."""
        with self._lock:
            clock = self._clocks[stream]
            for other, steps in event.items():
                if steps > clock.get(other, 0):
                    clock[other] = steps

    def synchronize(self) -> None:
        """The host waits for every stream."""
        with self._lock:
            for clock in list(self._clocks.values()):
                self.wait(HOST, clock)
            self._accesses.clear()

    def is_finished(self) -> bool:
        """Whether the host has waited for all the work of every stream."""
        with self._lock:
            host = self._clocks[HOST]
            return all(
                c.get(stream, 0) <= host.get(stream, 0) for stream, c in self._clocks.items()
            )

    def is_in_use(self, storage: object) -> bool:
        """Whether an access to `storage` may be in flight. If not, the host can race with none."""
        return storage in self._accesses

    def access(
        self, stream: Stream, storage: object, region: Region, writes: bool, label: Label
    ) -> Label | None:
        """Gives `stream` an access. Returns the label of an earlier one that it races with.

        `storage` is any object that can be weakly referenced, and is not kept alive.
        """
        with self._lock:
            clock, finished = self._clocks[stream], self._clocks[HOST]
            accesses = self._accesses.get(storage) or {}
            race = None
            for earlier, (step, earlier_label) in list(accesses.items()):
                if step <= finished.get(earlier.stream, 0):
                    del accesses[earlier]
                elif (
                    (writes or earlier.writes)
                    and step > clock.get(earlier.stream, 0)
                    and overlap(region, earlier.region)
                ):
                    race = earlier_label
            if stream != HOST:  # the host's own access is over before anything else starts
                clock[stream] = clock.get(stream, 0) + 1
                accesses[_Access(stream, region, writes)] = clock[stream], label
                if len(accesses) > _REMEMBERED:
                    del accesses[next(iter(accesses))]
            if accesses:
                self._accesses[storage] = accesses
            else:
                self._accesses.pop(storage, None)
            return race
