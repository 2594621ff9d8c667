"""What Linux offers on threads, children, open files and memory. Elsewhere these do nothing."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

LINUX = sys.platform == "linux"
libc: Any = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25  # since Linux 6.1


@dataclass(frozen=True)
class Task:
    id: int
    name: str
    parent: int
    is_alive: bool  # and no zombie


def _tasks(directory: str) -> list[Task]:
    found = []
    for entry in os.listdir(directory) if LINUX else ():
        if entry.isdigit():
            with contextlib.suppress(OSError), open(f"{directory}/{entry}/stat", "rb") as file:
                head, _, rest = file.read().decode(errors="replace").rpartition(")")
                if rest:
                    name, (state, parent) = head.partition("(")[2], rest.split()[:2]
                    found.append(Task(int(entry), name, int(parent), state != "Z"))
    return found


def threads() -> list[Task]:
    return _tasks("/proc/self/task")


def processes() -> list[Task]:
    return _tasks("/proc")


def children() -> set[int]:
    """The ids of this process's children: at least the main thread's, which adopts orphans."""
    me = os.getpid()
    try:
        with open(f"/proc/self/task/{me}/children", "rb", buffering=0) as file:
            return set(map(int, file.read().split()))
    except OSError:
        return {task.id for task in processes() if task.parent == me}


def open_files() -> dict[int, str]:
    found = {}
    for entry in os.listdir("/proc/self/fd") if LINUX else ():
        with contextlib.suppress(OSError):
            found[int(entry)] = os.readlink(f"/proc/self/fd/{entry}")
    return found


def own_file_offsets() -> None:
    """Gives this process its own position in each file that it has open for reading.

    Forks share one position, so a rank would skip what another has read.
    """
    import fcntl  # here, so that this module can be imported on Windows

    for fd in map(int, os.listdir("/proc/self/fd") if LINUX else ()):
        with contextlib.suppress(OSError):
            reads = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if reads and stat.S_ISREG(os.fstat(fd).st_mode):
                with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as copy:
                    copy.seek(os.lseek(fd, 0, os.SEEK_CUR))
                    os.dup2(copy.fileno(), fd, os.get_inheritable(fd))


def advise(start: int, size: int, advice: int) -> bool:
    """Calls madvise(2), and says whether it succeeded."""
    return LINUX and not libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def in_forks(reset: Callable[[], object]) -> None:
    """Has `reset` called in every child that this process forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def signal_on_parent_death(number: int) -> None:
    if LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def adopt_orphans() -> None:
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """On waking, this thread takes an idle core or waits its turn (SCHED_BATCH in sched(7)).

    The threads and processes that it starts meanwhile keep that policy.
    """
    priority = ctypes.byref(ctypes.c_int(0))
    ordinary = LINUX and libc.sched_getscheduler(0) == os.SCHED_OTHER
    try:
        if ordinary:
            libc.sched_setscheduler(0, os.SCHED_BATCH, priority)
        yield
    finally:
        if ordinary:
            libc.sched_setscheduler(0, os.SCHED_OTHER, priority)
