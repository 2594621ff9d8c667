"""The ranks of one job on this machine, seen as a stream of events."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence

from .._core import procfs
from .._core.channel import readable
from .._core.clock import clock
from .._core.messages import (
    PHASE_MARK,
    PHASES,
    DumpStack,
    Event,
    Exited,
    Imported,
    Interrupt,
    Kill,
    Logged,
    Output,
    Probe,
    Stack,
    Stream,
)
from .._core.stacks import parse_dump
from .._rank.exits import STACK_SIGNAL
from .template.handle import Process

# Above a pipe's capacity of 16 pages, so that a read never splits a phase mark.
_CHUNK = 32 * os.sysconf("SC_PAGE_SIZE")
_STEADY = 0.1  # seconds for which a whole dump has not grown


class LocalRanks:
    """Reads the sockets, pipes and logs of one job's ranks, and passes messages to them."""

    def __init__(self, processes: Sequence[Process], first_rank: int, directory: str) -> None:
        self.imported: list[Imported] = []
        self._templates = {process.template for process in processes}
        self._live = {
            rank: _Reader(process, f"{directory}/calls-{rank}")
            for rank, process in enumerate(processes, first_rank)
        }

    def send(self, rank: int, message: object, fds: Sequence[int] = ()) -> None:
        if rank not in self._live:
            return
        process = self._live[rank].process
        if isinstance(message, Kill):
            process.template.signal(process, signal.SIGKILL)
        elif isinstance(message, Interrupt):
            process.template.signal(process, signal.SIGINT)
        elif isinstance(message, DumpStack):
            self._live[rank].await_dump()
            process.template.signal(process, STACK_SIGNAL)
        elif isinstance(message, Probe):
            self._live[rank].probe(message)
        else:
            process.control.send(message, fds)

    def poll(self, timeout: float, also: Sequence[int] = ()) -> list[Event]:
        """Waits up to `timeout`, or until one of `also` is readable, and returns the new events."""
        fds = [fd for reader in self._live.values() for fd in reader.fds()]
        living = {t.channel.fileno(): t for t in self._templates if not t.channel.ended}
        # While ranks have all the cores, their messages gather and are handled together.
        with procfs.without_preempting():
            ready = readable([*fds, *living, *also], timeout)
        for fd in ready & living.keys():
            living[fd].pump()
        events: list[Event] = []
        for rank, reader in list(self._live.items()):
            code, template = reader.process.code, reader.process.template
            ended = code is not None or template.channel.ended
            for message in reader.read(None if ended else ready):
                if isinstance(message, Imported):
                    self.imported.append(message)
                else:
                    events.append((rank, message))
            if ended:
                lost = ""
                if code is None:
                    lost = template.with_cause("lost with the template that it was forked from")
                    events.append((rank, Output("stderr", "call", template.stderr().encode())))
                events += [(rank, reader.last_stack()), (rank, Exited(code or 0, lost))]
                self._live.pop(rank).close()
        return events

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()


class _Dump:
    """Stacks that a rank is about to add to a file. faulthandler writes them piece by piece."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size, self._grew_at = self._measure(), math.inf

    def is_whole(self) -> bool:
        if (size := self._measure()) > self._size:
            self._size, self._grew_at = size, clock()
        return clock() >= self._grew_at + _STEADY

    def _measure(self) -> int:
        with contextlib.suppress(OSError):  # a rank that is only starting has none
            return os.path.getsize(self._path)
        return 0


class _Reader:
    """Turns what one rank sends, prints and logs into messages."""

    def __init__(self, process: Process, log: str) -> None:
        self.process = process
        self._log = os.open(log, os.O_RDONLY | os.O_CREAT, 0o600)
        self._unfinished_line = b""
        self._pipes: dict[int, Stream] = {process.stdout: "stdout", process.stderr: "stderr"}
        self._marks = {"stdout": 0, "stderr": 0}
        self._probed = False
        self._dump: _Dump | None = None  # while one is due

    def fds(self) -> list[int]:
        channels = (self.process.control, self.process.watch)
        return [*self._pipes, *(channel.fileno() for channel in channels if not channel.ended)]

    def probe(self, message: Probe) -> None:
        # A frozen rank answers none, and they would fill its socket.
        if not self._probed or message.last:
            self._probed = True
            self.process.watch.send(message)

    def await_dump(self) -> None:
        """Has `read` give a `Stack` once the rank has written one."""
        self._dump = _Dump(self.process.stack_file)

    def read(self, ready: set[int] | None) -> list[object]:
        said: list[object] = []
        if ready is None or self.process.control.fileno() in ready:
            said += self.process.control.drain()
        if ready is None or self.process.watch.fileno() in ready:
            said += self.process.watch.drain()
            self._probed = False
        if self._dump and self._dump.is_whole():
            self._dump = None
            said.append(self.last_stack())
        # Read second and given first: these then hold all that came before the messages.
        pipes = [fd for fd in self._pipes if said or ready is None or fd in ready]
        return [*(part for fd in pipes for part in self._printed(fd)), *self._logged(), *said]

    def _printed(self, fd: int) -> Iterator[Output]:
        stream = self._pipes[fd]
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return
        if not data:
            del self._pipes[fd]
        for index, part in enumerate(data.split(PHASE_MARK)):
            self._marks[stream] += index > 0
            if part:
                yield Output(stream, PHASES[min(self._marks[stream], 2)], part)

    def _logged(self) -> Iterator[Logged]:
        while data := os.read(self._log, _CHUNK):
            lines, _, self._unfinished_line = (self._unfinished_line + data).rpartition(b"\n")
            if lines:
                yield Logged(lines.decode())
            if len(data) < _CHUNK:
                return

    def last_stack(self) -> Stack:
        with contextlib.suppress(OSError), open(self.process.stack_file, errors="replace") as file:
            return Stack(parse_dump(text) if (text := file.read()) else ())
        return Stack(())

    def close(self) -> None:
        os.close(self._log)
