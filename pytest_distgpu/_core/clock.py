"""The harness's clocks."""

import time
from collections.abc import Callable

clock = time.perf_counter  # time-machine patches time.time() in C, where no copy can avoid it

LONGEST_STEP = 0.5  # seconds


class Stopwatch:
    """Counts the seconds for which this process was running, not stopped by Ctrl-Z or a freezer.

    No clock tells those apart, and a frozen process gets no signal. So the stopwatch must be read
    often, and a longer gap between two readings counts as `LONGEST_STEP`.
    """

    def __init__(self, clock: Callable[[], float] = clock) -> None:
        self._clock, self._last, self._elapsed = clock, clock(), 0.0

    def read(self, paused: bool = False) -> float:
        """Returns the seconds so far. With `paused`, those since the last reading are left out."""
        before, self._last = self._last, self._clock()
        if not paused:
            self._elapsed += min(self._last - before, LONGEST_STEP)
        return self._elapsed
