"""The supervisor's handle on a template, and on the processes that it forks."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from ..._core import limits, simulation, stacks
from ..._core.channel import Channel
from ..._core.debug import log
from ..._core.messages import (
    Fork,
    Forked,
    ForkTemplate,
    Hazard,
    Prepare,
    Prepared,
    Reaped,
    Signal,
    Sweep,
)
from ..._rank import loading, streams
from ..._rank.exits import STACK_SIGNAL
from . import hazards, keeper, server

_STDERR_SHOWN = 8192  # bytes
_ANSWER = 0.5  # seconds for a template to act on a message or a signal


@dataclass
class Process:
    """The supervisor's ends of one rank's sockets and pipes."""

    template: Template
    token: int
    control: Channel
    watch: Channel
    stdout: int
    stderr: int
    stack_file: str
    pid: int | None = None
    code: int | None = None


# Given the template's socket, directory and file for errors, this starts it.
Starter = Callable[[int, str, int], None]


class Template:
    """A running template: asks it to load steps, and to fork, signal and discard ranks."""

    def __init__(self, start: Starter, within: str | None = None) -> None:
        with contextlib.ExitStack() as undo:
            self.directory = tempfile.mkdtemp(prefix="dgpu-", dir=within)
            self.short_directory = self.directory  # its root's, for paths that may hold sockets
            undo.callback(shutil.rmtree, self.directory, ignore_errors=True)
            # With no name, since the template removes its directory when it ends.
            self._errors = undo.enter_context(
                tempfile.TemporaryFile(buffering=0, dir=self.directory)
            )
            ours, theirs = socket.socketpair()
            self.channel = Channel(undo.enter_context(ours))
            with theirs:
                theirs.setblocking(True)
                start(theirs.fileno(), self.directory, self._errors.fileno())
            self._pid = self._await_start()
            undo.pop_all()
        log.debug("template %s started", self._pid)
        self.loaded: set[str] = set()  # the keys of steps that it has run
        self.read: dict[str, str | None] = {}  # variables, with the values that those steps saw
        self._tokens = itertools.count()
        self._processes: dict[int, Process] = {}
        self.modules: set[str] = set()  # those that it is known to have imported
        self._closed = False

    @classmethod
    def fresh(cls, hash_seed: int) -> Template:
        """Starts a template in a new interpreter."""

        def start(fd: int, directory: str, errors: int) -> None:
            subprocess.run(
                server.command(server.start, fd, directory, os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=[fd],
                # It serves later tests too, and so must not pass for a child of this one.
                env={**os.environ, "PYTHONHASHSEED": str(hash_seed), simulation.VARIABLE: ""},
            )

        return cls(start)

    @classmethod
    def forked(cls, adopt: Callable[[], None]) -> Template:
        """A fork of this process. `adopt` runs in it first."""

        def start(fd: int, directory: str, errors: int) -> None:
            parent = os.getpid()
            streams.flush()
            if (pid := hazards.fork()) == 0:
                try:
                    kept_by = keeper.detach(fd, directory, parent)
                    adopt()
                    null = os.open(os.devnull, os.O_RDWR)
                    for standard, source in enumerate((null, null, errors)):
                        os.dup2(source, standard)
                    server.serve(fd, directory, kept_by)
                except BaseException:
                    server.write_traceback(errors)
                finally:
                    os._exit(1)
            with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
                os.waitpid(pid, 0)

        template = cls(start)
        template.modules.update(sys.modules)
        return template

    def copy(self) -> Template:
        """A fork of this template, which ends when this one does."""

        def start(fd: int, directory: str, errors: int) -> None:
            self.channel.send(ForkTemplate(directory), [fd, errors])

        copy = Template(start, within=self.directory)
        copy.loaded, copy.modules = set(self.loaded), set(self.modules)
        copy.read, copy.short_directory = dict(self.read), self.short_directory
        return copy

    @property
    def alive(self) -> bool:
        self.pump()
        return not self.channel.ended

    def stderr(self) -> str:
        """The end of what it has written to stderr, such as the traceback that ended it."""
        if self._errors.closed:
            return ""
        start = max(os.fstat(self._errors.fileno()).st_size - _STDERR_SHOWN, 0)
        return os.pread(self._errors.fileno(), _STDERR_SHOWN, start).decode(errors="replace")

    def with_cause(self, loss: str) -> str:
        """`loss`, and the template's last error if it left one."""
        lines = self.stderr().strip().splitlines()
        return f"{loss}: {lines[-1]}" if "Traceback (most recent call last):" in lines else loss

    def await_step(self, request: Prepare) -> Prepared:
        """Waits for the answer to a request that was sent. A template that hangs is killed."""
        attempts = 2 if request.trial else 1
        limit = request.timeout * attempts + _ANSWER
        try:
            while not isinstance(reply := self.channel.receive(limit), Prepared):
                if reply is None:
                    return Prepared(Hazard(self._end_hung(request)), spoiled=True)
                self._note(reply)
        except EOFError:
            return Prepared(Hazard(self.with_cause("loading ended the template")), spoiled=True)
        if reply.hazard is None:
            self.loaded.add(request.step.key)
            self.modules.update(reply.imported)
        return reply

    def fork(self, hash_seed: int | None = None) -> Process:
        """A rank that waits for a job. With a `hash_seed`, it becomes a new interpreter."""
        token = next(self._tokens)
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            kept, sent = [], []
            for open_pair in (_socket_pair, _socket_pair, os.pipe, os.pipe):
                our_end, their_end = open_pair()
                ours.callback(os.close, our_end)  # only if we run out of descriptors
                theirs.callback(os.close, their_end)
                kept.append(our_end)
                sent.append(their_end)
            self.channel.send(Fork(token, hash_seed), sent)
            ours.pop_all()
        control, watch, stdout, stderr = kept
        os.set_blocking(stdout, False)
        os.set_blocking(stderr, False)
        stack = server.stack_file(self.directory, token)
        process = Process(self, token, Channel(control), Channel(watch), stdout, stderr, stack)
        self._processes[token] = process
        return process

    def signal(self, process: Process, number: int) -> None:
        # Through the parent, which alone knows that the id has not been reused.
        self.channel.send(Signal(process.token, number))

    def discard(self, process: Process) -> None:
        if self._processes.pop(process.token, None) is None:
            return
        if process.code is None and not self.channel.ended:
            self.signal(process, signal.SIGKILL)
        process.control.close()
        process.watch.close()
        os.close(process.stdout)
        os.close(process.stderr)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(process.stack_file)

    def sweep(self) -> None:
        if not self.channel.ended:
            self.channel.send(Sweep())

    def pump(self) -> None:
        for message in self.channel.drain():
            self._note(message)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for process in self._processes.values():
            if self.channel.ended and process.pid and process.code is None:
                server.kill_group(process.pid)  # the template died, and cannot
        self.channel.hang_up()
        # It closes its end once every process below it is dead.
        with contextlib.suppress(EOFError):
            while self.channel.receive(3) is not None:
                pass
        self.channel.close()
        log.debug("template %s ended; its stderr:\n%s", self._pid, self.stderr())
        self._errors.close()
        for process in list(self._processes.values()):
            self.discard(process)
        shutil.rmtree(self.directory, ignore_errors=True)
        loading.remove_temporary_files(self.directory)

    def _await_start(self) -> int | None:
        """Returns the new template's process id, or None if it died at once.

        Raises OSError if one of the machine's limits explains the death.
        """
        try:
            started = self.channel.receive()
        except EOFError:
            if limits.explain(cause := self.with_cause("the template did not start")):
                raise OSError(cause) from None
            return None
        assert isinstance(started, Forked)
        return started.pid

    def _end_hung(self, request: Prepare) -> str:
        """Kills the template, and says where it stood."""
        assert self._pid is not None
        os.kill(self._pid, STACK_SIGNAL)
        with contextlib.suppress(EOFError):
            self.channel.receive(_ANSWER)
        os.kill(self._pid, signal.SIGKILL)
        where = stacks.at(stacks.parse_dump(self.stderr()))
        return f"loading {request.step.key} took more than {request.timeout:g} s{where}"

    def _note(self, message: object) -> None:
        if isinstance(message, Forked) and message.token in self._processes:
            self._processes[message.token].pid = message.pid
        elif isinstance(message, Reaped) and message.token in self._processes:
            self._processes[message.token].code = message.code
        elif isinstance(message, Reaped):  # discarded before it had made its file
            with contextlib.suppress(FileNotFoundError):
                os.unlink(server.stack_file(self.directory, message.token))


def _socket_pair() -> tuple[int, int]:
    first, second = socket.socketpair()
    return first.detach(), second.detach()
