"""The happens-before order of one process's streams, kept as vector clocks.

A *stream* runs its work in the order given, and is named by a number. `HOST` is the program
itself: work on every stream starts after all that the host has waited for. Each piece of work has
a *tick*, from one counter that never goes back.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping

HOST = -1

# For each stream, the tick up to which its work comes before.
Clock = Mapping[int, int]


class StreamOrder:
    """What each stream has been made to wait for."""

    def __init__(self) -> None:
        self._clocks: dict[int, dict[int, int]] = defaultdict(dict)
        self._lock = threading.Lock()

    def record(self, stream: int, tick: int) -> Clock:
        """The clock of an event, which follows the work that `stream` was given up to `tick`."""
        with self._lock:
            return {**self._clocks[stream], stream: tick}

    def wait(self, stream: int, event: Clock) -> None:
        """Later work on `stream` follows the event. If the host waits, all later work does."""
        with self._lock:
            clock = self._clocks[stream]
            for other, tick in event.items():
                if tick > clock.get(other, 0):
                    clock[other] = tick

    def last_tick_followed(self, stream: int, other: int) -> int:
        """The tick up to which the work of `other` comes before any new work of `stream`."""
        with self._lock:
            return max(self._clocks[stream].get(other, 0), self._clocks[HOST].get(other, 0))
