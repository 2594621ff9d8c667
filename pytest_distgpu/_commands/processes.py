"""Finds the relatives of a child, and kills them."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator

from .._core import procfs

_LONGEST_DEATH = 5.0  # seconds; a process that is stuck in the kernel may never die


class Tree:
    """The machine's processes at one moment."""

    def __init__(self) -> None:
        self._parents = {task.id: task.parent for task in procfs.processes()}

    def ancestors(self, pid: int) -> Iterator[int]:
        """From the parent up. They stop short of this process."""
        while (pid := self._parents.get(pid, 0)) not in (0, os.getpid()):
            yield pid

    def with_descendants(self, pids: Collection[int]) -> set[int]:
        found = {pid for pid in self._parents if any(up in pids for up in self.ancestors(pid))}
        return found | set(pids)


def was_started_with(pid: int, text: str) -> bool:
    """Whether `text` is in the environment that a process was started with."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return text.encode() in file.read()
    return False


def of_multiprocessing() -> dict[int, bool]:
    """This process's workers and fork server, each with whether multiprocessing will end it."""
    found = {}
    # Not active_children(), which reaps, and so would race with the test's own thread.
    if process := sys.modules.get("multiprocessing.process"):
        for worker in list(process._children):
            with contextlib.suppress(ValueError):  # it has been closed
                found[worker.pid] = worker.daemon
    if server := sys.modules.get("multiprocessing.forkserver"):
        found[server._forkserver._forkserver_pid] = True
    return found


def kill(pids: Iterable[int]) -> None:
    """Stops all before it kills any, so that none reacts to another's death.

    Returns once they are dead, since until then they hold their ports and files.
    """
    others = [pid for pid in pids if pid not in (0, os.getpid())]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in others:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
    end = time.monotonic() + _LONGEST_DEATH
    while others and time.monotonic() < end:
        others = [task.id for task in procfs.processes() if task.id in others and task.is_alive]
        time.sleep(0.002)
