"""An ordered stream of messages between the leader and one follower, through a TCPStore.

Each direction is a row of numbered keys. A key holds a line of JSON, the header, and then the next
piece of the stream. A key with an empty piece is a heartbeat.

Only threads touch the store: a call to a frozen store never returns, and heartbeats must go on
while the main thread runs a test or a fixture.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import codec
from .messages import Goodbye
from .torchrun import PATIENCE, Place

_PIECE = 1 << 20  # bytes; the store refuses values above 8 MB
_WINDOW = 4 * _PIECE  # bytes that may be on their way
_POLL = 0.02  # seconds, while the two ends look for each other
_FLUSH = 2.0  # seconds for the last words to reach the store
_FOREVER = timedelta(days=20)  # a wait that times out is logged by torch


def open_store(place: Place, serve: bool = False) -> Any:
    import torch.distributed

    dist: Any = torch.distributed  # its stores are missing from its type stubs
    timeout = timedelta(seconds=place.patience if place.agent_has_store else place.patience_to_join)
    store = dist.TCPStore(
        place.host, place.port, is_master=serve, timeout=timeout, wait_for_workers=False
    )
    store.set_timeout(_FOREVER)
    return dist.PrefixStore("distgpu", store)


class Link:
    """One end of the stream to node `peer`. It notices when the other end leaves or is lost."""

    def __init__(self, place: Place, peer: int) -> None:
        self.goodbye: Goodbye | None = None  # the peer's
        self.ended = ""  # why nothing more will come; set once all that did come has been received
        self._place, self._peer = place, peer
        self._wakeup = os.pipe()
        for fd in self._wakeup:
            os.set_blocking(fd, False)
        self._lock = threading.Condition()
        self._outgoing = bytearray()
        self._leaving = False
        self._arrived: deque[bytes] = deque()
        self._partial = bytearray()
        self._messages: deque[object] = deque()
        self._sent = self._acknowledged = 0  # bytes of our stream
        self._taken = self._reported = 0  # bytes of the peer's
        self._keys_read = 0
        self._silence = 0.0
        self._beat = min(1.0, place.patience / 10)
        self._why = ""
        self._over = threading.Event()
        self._flushed = threading.Event()  # or there is no one left to tell
        self._threads = [self._start(self._write), self._start(self._watch)]

    def fileno(self) -> int:
        """Readable when `receive` has news, provided that it last returned None."""
        return self._wakeup[0]

    @property
    def is_over(self) -> bool:
        """Whether the peer has left or is lost. Any thread may ask."""
        return self._over.is_set()

    @property
    def is_congested(self) -> bool:
        return self._sent - self._acknowledged > _WINDOW

    def send(self, message: object) -> None:
        line = codec.encode(message) + b"\n"
        with self._lock:
            self._outgoing += line
            self._sent += len(line)
            self._lock.notify()

    def receive(self) -> object:
        """The next message, or None. Never blocks."""
        if not self._messages and not self.ended:
            with contextlib.suppress(BlockingIOError):
                os.read(self._wakeup[0], 1 << 16)
            why = self._why  # read first, so that nothing arrives unseen before the end
            try:
                self._unpack()
            except codec.Garbled as error:
                why = f"it sent something unreadable ({error}); is its pytest-distgpu the same?"
                self._end(why)
            self.ended = why
        return self._messages.popleft() if self._messages else None

    def leave(self, goodbye: Goodbye) -> None:
        self.send(goodbye)
        with self._lock:
            self._leaving = True
            self._lock.notify()

    def close(self) -> None:
        """Closes the link after `leave`. Node 0 first waits for an answer: it holds the store."""
        (self._flushed if self._place.node else self._over).wait(self._place.patience)
        self._end("the link is closed")
        for thread in self._threads:
            thread.join(_FLUSH)
            if thread.is_alive():  # the store is frozen, and holds the others too
                break
        with self._lock:
            for fd in self._wakeup:
                os.close(fd)
            self._wakeup = (-1, -1)

    def _unpack(self) -> None:
        for _ in range(len(self._arrived)):
            piece = self._arrived.popleft()
            self._taken += len(piece)
            *ends, rest = piece.split(b"\n")
            for end in ends:
                message = codec.decode(bytes(self._partial) + end)
                self._partial.clear()
                if isinstance(message, Goodbye):
                    self.goodbye = message
                else:
                    self._messages.append(message)
            self._partial += rest
        with self._lock:
            self._lock.notify()

    def _start(self, work: Callable[..., None], *args: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*args)
            except Exception as error:
                where = f"{self._place.host}:{self._place.port}"
                said = str(error).strip().partition("\n")[0]
                self._end(f"the connection through torchrun's store at {where} failed ({said})")

        thread = threading.Thread(target=run, name=f"distgpu-node-{self._peer}", daemon=True)
        thread.start()
        return thread

    def _end(self, why: str) -> None:
        self._why = self._why or why
        self._over.set()
        self._flushed.set()
        self._wake()

    def _wake(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # full, or closed
            os.write(self._wakeup[1], b"!")

    def _watch(self) -> None:
        # Beats are counted, not timed: tests replace the clock, and we may be the one that paused.
        while not self._over.wait(self._beat):
            self._silence += self._beat
            if self._keys_read and self._silence > self._place.patience:
                self._end(f"it was silent for {self._place.patience:g} s ({PATIENCE})")
            elif self._silence > (limit := self._place.patience_to_join):
                self._end(f"it did not join within {limit:g} s (10 times {PATIENCE})")

    def _meet(self, store: Any) -> str | None:
        """A name for the link, with a fresh part from each end.

        The store outlives torchrun's restarts, so what we find there may be a dead process's.
        """
        ours = uuid.uuid4().hex
        offer = f"offer/{self._place.node or self._peer}"
        if self._place.node:
            store.set(offer, json.dumps(ours))
        while not self._over.wait(_POLL):
            if self._place.node and store.check([f"answer/{ours}"]):
                name = f"{ours}-{json.loads(store.get(f'answer/{ours}'))}"
                store.set(name, "true")
                return name
            if not self._place.node and store.check([offer]):
                theirs = json.loads(store.get(offer))
                store.set(f"answer/{theirs}", json.dumps(ours))
                if store.check([name := f"{theirs}-{ours}"]):
                    return name
        return None

    def _write(self) -> None:
        store = open_store(self._place)
        if (name := self._meet(store)) is None:
            return
        reader = self._start(self._read, name)
        self._threads.append(reader)
        number, last = 0, False
        while not last:
            with self._lock:
                self._lock.wait_for(self._has_news, self._beat if number else 0)
                piece = bytes(self._outgoing[:_PIECE])
                del self._outgoing[:_PIECE]
                last = self._leaving and not self._outgoing
                self._reported = self._taken
            header = json.dumps({"taken": self._reported, "last": last}).encode()
            store.set(f"{name}/{self._place.node}/{number}", header + b"\n" + piece)
            number += 1
        store.check([name])  # set() does not wait for the store to have the value
        self._flushed.set()
        self._over.wait()
        if reader.is_alive():  # a thread that is in torch when Python ends can abort it
            store.set(f"{name}/{self._peer}/{self._keys_read}", "null")

    def _has_news(self) -> bool:
        return bool(self._outgoing) or self._leaving or self._taken - self._reported >= _PIECE

    def _read(self, name: str) -> None:
        store = open_store(self._place)
        while not self.is_over:
            key = f"{name}/{self._peer}/{self._keys_read}"
            line, _, piece = store.get(key).partition(b"\n")
            if self.is_over:
                return
            header = json.loads(line)
            self._silence = 0.0
            self._keys_read += 1
            self._acknowledged = int(header["taken"])
            if piece:
                self._arrived.append(piece)
            if header["last"]:
                self._end("it left the run")
            else:
                self._wake()
                store.delete_key(key)
