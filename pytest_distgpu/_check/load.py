"""How busy a rank is, leaving out what it costs to do nothing."""

from __future__ import annotations

import _thread
import contextlib
import os
import time

from .._core.procfs import LINUX

_THREADS = "/proc/self/task"
_LOOP = b"gloo_tcp_loop"
_IDLE_LOOP = 0.03  # of one core; an idle loop takes about 0.2%


class Load:
    """Measures the process for the thread that watches it.

    Each gloo group has an event loop that wakes 100 times a second, with or without work. A few
    hundred of those would pass for a busy rank.
    """

    def __init__(self) -> None:
        self._loops: dict[int, float] = {}  # the CPU time of each when last seen, by thread id
        self._seen = time.monotonic()
        self._idle = 0.0

    def cpu(self) -> float:
        """The CPU seconds so far, less those of the caller and of loops with nothing to do."""
        before, self._seen = self._seen, time.monotonic()
        for thread, earlier in list(self._loops.items()):
            try:
                self._loops[thread] = used = _cpu_of(thread)
            except OSError:
                del self._loops[thread]
                continue
            if used - earlier < _IDLE_LOOP * (self._seen - before):
                self._idle += used - earlier
        return time.process_time() - time.thread_time() - self._idle

    def has_runnable_thread(self) -> bool:
        """Whether a thread other than the caller and the loops has, or waits for, a core."""
        found = False
        threads = set(map(int, os.listdir(_THREADS))) if LINUX else set()
        for thread in threads - self._loops.keys() - {_thread.get_native_id()}:
            with contextlib.suppress(OSError), open(f"{_THREADS}/{thread}/stat", "rb", 0) as file:
                head, _, rest = file.read().rpartition(b") ")
                if head.endswith(_LOOP):
                    self._loops[thread] = _cpu_of(thread)
                else:
                    found |= rest[:1] in (b"R", b"D")
        return found


def _cpu_of(thread: int) -> float:
    return time.clock_gettime(~thread << 3 | 6)  # the clock that pthread_getcpuclockid() gives
