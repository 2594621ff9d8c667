"""Records every change that a run makes to its directory.

Each call that may change the directory is held until all threads of the job are asleep. Then the
directory is read, and one of the held calls goes on. This has two consequences:

- Every recorded state really was on disk, whole, at one moment. None is put together from parts,
  so a job that is right under any timing cannot fail.
- We choose the order of the writers. The `slow` one goes on only when no other can, so the others
  get as far ahead of it as the job's own barriers and locks allow. A missing barrier then shows
  in every run, and not only in an unlucky one.

A call that takes a path is held wherever that path leads: to read it from the caller's memory would
need the right to trace the caller, which Yama denies on many systems. Its effect tells enough.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._core import stacks
from .._core.messages import Frame
from . import seccomp
from .seccomp import Effect, StoppedCall
from .states import Scanner, State
from .subscribing import stack_signal
from .watching import FileWatcher

# Seconds that a call is held for threads that keep running. A thread that waits by spinning, as
# one does for a GPU, never sleeps, so the time is halved whenever it runs out.
_MOST_PATIENCE, _LEAST_PATIENCE = 2.0, 0.01


class Writer(NamedTuple):
    rank: int
    background: bool  # any thread but the main one, or a child process


@dataclass(frozen=True)
class FileCall:
    """The call that made a change."""

    writer: Writer
    frames: tuple[Frame, ...]  # of its thread; none if that runs no Python of the rank's
    written: str | None  # the file, if it was a write


@dataclass(frozen=True)
class Change:
    cause: FileCall
    before: State
    after: State


class Recorder(FileWatcher):
    """Records one run of `size` ranks in `changes`. Writers go on in the order of their ranks."""

    effects = frozenset({Effect.WRITE, Effect.OTHER})

    def __init__(self, root: str, scanner: Scanner, size: int, slow: Writer | None) -> None:
        super().__init__(root)
        self.changes: list[Change] = []
        self._scanner, self._size, self._slow = scanner, size, slow
        if slow and slow.background:
            self._slow_threads = slow.rank
        self._state = scanner.scan()
        self._held: dict[int, tuple[StoppedCall, str | None]] = {}  # by thread, oldest first
        self._processes: dict[int, int] = {}  # of each thread that has made a call
        self._last: FileCall | None = None
        self._patience = _MOST_PATIENCE

    def finish(self) -> None:
        """Notes what the last call did. Call it once the ranks have ended."""
        self._note(self._scanner.scan())

    def _handle(self, call: StoppedCall, file: str | None) -> None:
        self._held.pop(call.thread, None)  # a signal has interrupted that one
        if call.thread not in self._processes:
            self._processes[call.thread] = int(_status(call.thread, "Tgid") or call.thread)
        if call.descriptor is None or file is not None:
            self._held[call.thread] = call, file
        else:
            call.proceed()

    def _serve(self) -> None:
        if not self._held:
            self._receive(None)
            return
        if self._wait_until(self._is_at_rest, self._patience):
            self._patience = _MOST_PATIENCE
            self._note(self._scanner.scan())
        else:
            self._patience = max(self._patience / 2, _LEAST_PATIENCE)
            self._note(self._scan_until_steady())
        if self._held:
            self._release(min(self._held, key=self._turn))

    def _writer(self, call: StoppedCall) -> Writer:
        rank = self._ranks[call.listener]
        return Writer(rank.rank, background=call.thread != rank.pid)

    def _turn(self, thread: int) -> tuple[bool, Writer]:
        writer = self._writer(self._held[thread][0])
        return writer == self._slow, writer

    def _is_at_rest(self) -> bool:
        if len(self._ranks) < self._size:
            return False
        processes = {rank.pid for rank in self._ranks.values()}.union(self._processes.values())
        # Twice, since a thread that was seen asleep may be woken by one that is looked at later.
        return _are_asleep(_threads(processes)) and _are_asleep(_threads(processes))

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Receives calls until the condition holds with none left to receive, or time is up."""
        deadline = time.monotonic() + seconds
        while not self._ended and time.monotonic() < deadline:
            if self._receive(0):
                continue
            if not condition():
                self._receive(1)
            elif not self._receive(0):
                return True
        return False

    def _scan_until_steady(self) -> State:
        """Reads the directory while the last call may still be under way."""
        while not self._ended:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                state = self._scanner.scan()
                if state == self._scanner.scan():
                    return state
        return self._state

    def _note(self, state: State) -> None:
        if self._last and state != self._state:
            self.changes.append(Change(self._last, self._state, state))
        self._state = state

    def _release(self, thread: int) -> None:
        frames = self._stack_of(self._held[thread][0])
        if thread in self._held:
            call, file = self._held.pop(thread)
            written = file if call.effect is Effect.WRITE else None
            self._last = FileCall(self._writer(call), frames, written)
            self._count(call, file)
            call.proceed()

    def _stack_of(self, call: StoppedCall) -> tuple[Frame, ...]:
        """Has a held thread write its stack, which faulthandler does without the GIL.

        The signal withdraws the call, and the thread makes it again (SA_RESTART).
        """
        caught = int(_status(call.thread, "SigCgt") or "0", 16)
        if not caught >> (stack_signal() - 1) & 1:
            return ()  # another program, which the signal would kill
        file = self._ranks[call.listener].stacks
        start = os.fstat(file).st_size
        seccomp.signal_thread(call.thread, stack_signal())
        self._wait_until(lambda: _are_asleep([call.thread]), float("inf"))
        dump = os.pread(file, os.fstat(file).st_size - start, start)
        return stacks.parse_dump(dump.decode(errors="replace"))


def _read_proc(thread: int, name: str) -> bytes:
    """Returns one of a thread's files in /proc, or nothing if the thread has ended."""
    try:
        with open(f"/proc/{thread}/task/{thread}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _status(thread: int, field: str) -> str:
    text = _read_proc(thread, "status").decode(errors="replace")
    return text.partition(f"\n{field}:\t")[2].partition("\n")[0]


def _threads(processes: Iterable[int]) -> list[int]:
    threads: list[int] = []
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            threads += map(int, os.listdir(f"/proc/{process}/task"))
    return threads


def _are_asleep(threads: Iterable[int]) -> bool:
    """Returns whether none runs (R) or waits for a disk (D), as proc_pid_stat(5) has it."""
    states = (_read_proc(thread, "stat").rpartition(b") ")[2][:1] for thread in threads)
    return not any(state in (b"R", b"D") for state in states)
