"""Messages, and descriptors with them, over a socket pair between two of our own processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence

from .clock import LONGEST_STEP, Stopwatch

_HEADER = struct.Struct("!Q")
_FD = struct.Struct("i")
_FD_SPACE = 128  # bytes, for more descriptors than any message comes with


class Channel:
    """One end of a socket pair. Messages are pickled, and arrive whole and in order."""

    def __init__(self, end: socket.socket | int) -> None:
        self._socket = socket.socket(fileno=end) if isinstance(end, int) else end
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self._socket.set_inheritable(False)
        self._buffer = bytearray()
        self._messages: deque[object] = deque()
        self._fds: deque[int] = deque()
        self._sending = threading.RLock()
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._writing = False
        self.ended = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Sends a message, with descriptors. A dead peer is no error: its reaper reports that."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._outbox.append((_HEADER.pack(len(body)) + body, fds))
            # A signal handler or a finalizer that logs comes back in while we write.
            while self._outbox and not self._writing:
                try:
                    self._writing = True
                    if self._outbox:  # a handler may have emptied it just now
                        self._write(*self._outbox.popleft())
                finally:
                    self._writing = False

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        sent = socket.send_fds(self._socket, [data], fds) if fds else 0
        if sent < len(data):
            self._socket.sendall(memoryview(data)[sent:])

    def drain(self) -> list[object]:
        """The whole messages that have arrived. Never blocks, even on half of one."""
        with contextlib.suppress(BlockingIOError):
            while not self.ended:
                self._read(socket.MSG_DONTWAIT)
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def receive(self, timeout: float | None = None) -> object:
        """The next message, or None after `timeout`. Raises EOFError if the peer is gone."""
        stopwatch = Stopwatch()
        while not self._messages:
            if self.ended:
                raise EOFError
            while timeout is not None and not readable(
                [self.fileno()], min(timeout - stopwatch.read(), LONGEST_STEP)
            ):
                if stopwatch.read() >= timeout:
                    return None
            self._read()
        return self._messages.popleft()

    def take_fds(self, count: int) -> list[int]:
        return [self._fds.popleft() for _ in range(count)]

    def hang_up(self) -> None:
        """Ends our side of the stream, even if a fork of this process still holds the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.ended = True
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def _read(self, flags: int = 0) -> None:
        try:
            # socket.recv_fds() drops its flags, and imports a module in each call.
            data, extras, _, _ = self._socket.recvmsg(1 << 16, _FD_SPACE, flags)
        except ConnectionResetError:
            data, extras = b"", []
        fds = [fd for _, _, packed in extras for (fd,) in _FD.iter_unpack(packed)]
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds.extend(fds)
        self.ended = not data
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            self._messages.append(pickle.loads(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]


def readable(fds: Sequence[int], timeout: float) -> set[int]:
    # select() fails on descriptors above 1023.
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(max(timeout, 0) * 1000)}
