"""Watches the file system calls of one run's ranks, from a thread of the calling process.

Each rank calls `subscribe`, which sends its seccomp listener to the `FileWatcher`. The ranks cannot
watch themselves, since native code may hold the GIL while it writes.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from . import seccomp
from .seccomp import Effect, StoppedCall
from .subscribing import Subscription, socket_address


@dataclass(frozen=True)
class WatchedRank:
    rank: int
    pid: int
    stacks: int  # the descriptor of the file that its threads write their stacks to


class FileWatcher:
    """Receives the ranks' calls, and notes those that concern the files under `root`.

    Attributes:
        read: The files that were read, relative to the root.
        writes: The number of calls that wrote to a file there.
    """

    effects = frozenset({Effect.READ, Effect.WRITE})

    def __init__(self, root: str) -> None:
        self.read: set[str] = set()
        self.writes = 0
        self._prefix = root + os.sep
        self._ranks: dict[int, WatchedRank] = {}  # by listener
        self._poll = select.poll()
        self._slow_threads: int | None = None
        self._ended = False
        self._error: BaseException | None = None

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    @contextlib.contextmanager
    def watching(self, folder: str) -> Iterator[Subscription]:
        """Serves the ranks that are run inside the `with` block."""
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as self._socket,
            socket_address(folder) as address,
        ):
            self._socket.bind(address)
            self._poll.register(self._socket, select.POLLIN)
            thread = threading.Thread(target=self._main, name="distgpu-resume", daemon=True)
            thread.start()
            try:
                yield Subscription(folder, self.effects, self._slow_threads)
            finally:
                self._ended = True
                self._socket.shutdown(socket.SHUT_RD)  # wakes the thread
                thread.join()
                os.unlink(address)
                if self._error:
                    raise self._error

    def _main(self) -> None:
        try:
            while not self._ended:
                self._serve()
        except BaseException as error:
            self._error = error
            self._socket.shutdown(socket.SHUT_RD)
        finally:
            # Whatever is still stopped gets an error, and so does not hang.
            for listener, rank in self._ranks.items():
                os.close(listener)
                os.close(rank.stacks)

    def _serve(self) -> None:
        self._receive(None)

    def _receive(self, milliseconds: int | None) -> bool:
        """Handles what has arrived, or arrives in that time. Returns whether anything did."""
        ready = self._poll.poll(milliseconds)
        if self._ended:
            return False
        for descriptor, events in ready:
            if descriptor not in self._ranks:
                self._add_rank()
            elif events & select.POLLHUP:
                self._poll.unregister(descriptor)
            elif events & select.POLLIN and (call := seccomp.receive(descriptor)):
                self._handle(call, self._file_of(call))
        return bool(ready)

    def _add_rank(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._socket, 64, 2)
        listener, stacks = descriptors
        rank, pid = map(int, message.split())
        self._ranks[listener] = WatchedRank(rank, pid, stacks)
        self._poll.register(listener, select.POLLIN)

    def _file_of(self, call: StoppedCall) -> str | None:
        """Returns the path under the root of the file that the call names by a descriptor."""
        if call.descriptor is not None:
            with contextlib.suppress(OSError):  # the descriptor is bad, or the thread has died
                path = os.readlink(f"/proc/{call.thread}/fd/{call.descriptor}")
                if path.startswith(self._prefix):
                    return path.removeprefix(self._prefix)
        return None

    def _handle(self, call: StoppedCall, file: str | None) -> None:
        self._count(call, file)
        call.proceed()

    def _count(self, call: StoppedCall, file: str | None) -> None:
        if file is not None and call.effect is Effect.READ:
            self.read.add(file)
        if file is not None and call.effect is Effect.WRITE:
            self.writes += 1
