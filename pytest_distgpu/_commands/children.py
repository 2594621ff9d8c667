"""What the watcher knows of one child."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator

from .._child.messages import Hello, Usage
from .._core.channel import Channel
from .._core.messages import Probe, Release, Snapshot

_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid, as in unix(7)


class Child:
    """A process that has simulated GPUs, and has connected to the watcher."""

    def __init__(self, end: socket.socket, now: float) -> None:
        # From the kernel, since a child in a container has another number for itself.
        credentials = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid: int = _CREDENTIALS.unpack(credentials)[0]
        self.owner = ""
        self.rank: int | None = None  # in the last job that it joined
        self.job_number = 0  # of that job
        self.snapshot: Snapshot | None = None
        self.usage = Usage({}, {})
        self.progressed_at = now  # when it last made a collective, or else joined
        self.exiting_since: float | None = None
        self.is_released = False
        self.has_ended = False
        self.status: int | None = None  # None also after a death by signal
        self._channel = Channel(end)
        self._status_pipe: int | None = None
        self._owes_answer = False

    def fds(self) -> list[int]:
        """Those that become readable when there is news."""
        found = [] if self._channel.ended else [self._channel.fileno()]
        return found if self._status_pipe is None else [*found, self._status_pipe]

    def has_exited(self) -> bool:
        """Whether it has gone. If so, the next `messages()` are its last."""
        if self._status_pipe is None:
            return self._channel.ended
        try:
            while status := os.read(self._status_pipe, 1):
                self.status = status[0]
        except BlockingIOError:
            return False
        return True

    def messages(self) -> Iterator[object]:
        for message in self._channel.drain():
            if isinstance(message, Hello):
                self.owner = message.owner
                (self._status_pipe,) = self._channel.take_fds(1)
                os.set_blocking(self._status_pipe, False)
            elif isinstance(message, Usage):
                self.usage = message
            elif isinstance(message, Snapshot):
                self.snapshot, self._owes_answer = message, False
            yield message

    def probe(self) -> None:
        # A frozen child answers none, and they would fill its socket.
        if not self._owes_answer and not self.is_released:
            self._owes_answer = True
            self._channel.send(Probe())

    def release(self) -> None:
        """Lets it exit, or live on without the watcher."""
        if not self.is_released:
            self.is_released = True
            self._channel.send(Release())

    def close(self) -> None:
        self.has_ended = True
        self._channel.close()
        if self._status_pipe is not None:
            os.close(self._status_pipe)
            self._status_pipe = None
