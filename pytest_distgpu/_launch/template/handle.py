"""The supervisor's handle on a template, and on the processes that it forks."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..._core.channel import Channel
from ..._core.messages import Fork, Forked, Prepare, Prepared, Reaped, Signal, Sweep
from ..._rank import streams
from . import hazards, server


@dataclass
class Process:
    token: int
    control: Channel
    watch: Channel
    stdout: int
    stderr: int
    stack_file: str
    pid: int | None = None
    code: int | None = None


class Template:
    def __init__(self, launch: Callable[[int, str], Callable[[], object]]) -> None:
        """`launch(fd, directory)` starts the server, and returns a way to wait for its end."""
        self.directory = tempfile.mkdtemp(prefix="distgpu-")
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            theirs.setblocking(True)
            self._wait = launch(theirs.fileno(), self.directory)
        self.loaded: set[str] = set()  # the keys of steps that it has run
        self._tokens = itertools.count()
        self._processes: dict[int, Process] = {}
        self._spares: list[Process] = []
        self._closed = False

    @classmethod
    def fresh(cls, spawn: bool) -> Template:
        def launch(fd: int, directory: str) -> Callable[[], object]:
            # Ranks must agree on the order of sets, as forks of one process do.
            env = dict(os.environ)
            if not env.get("PYTHONHASHSEED", "").isdigit():
                env["PYTHONHASHSEED"] = str(random.SystemRandom().randrange(1, 2**32))
            process = subprocess.Popen(
                server.command(server.__name__, fd, directory, os.getpid(), spawn),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[fd],
                env=env,
            )
            return process.wait

        return cls(launch)

    @classmethod
    def forked(cls, adopt: Callable[[], None]) -> Template:
        """A fork of this process. `adopt` runs in it first."""

        def launch(fd: int, directory: str) -> Callable[[], object]:
            parent = os.getpid()
            streams.flush()
            if (pid := hazards.fork()) == 0:
                try:
                    adopt()
                    null = os.open(os.devnull, os.O_RDWR)
                    for standard in range(3):
                        os.dup2(null, standard)
                    server.serve(fd, directory, parent, False)
                finally:
                    os._exit(1)
            return lambda: os.waitpid(pid, 0)

        return cls(launch)

    @property
    def alive(self) -> bool:
        self.pump()
        return not self.channel.ended

    def prepare(self, request: Prepare) -> Prepared:
        self.channel.send(request)
        try:
            while not isinstance(reply := self.channel.receive(), Prepared):
                self._note(reply)
        except EOFError:
            return Prepared("loading ended the template", spoiled=True)
        if reply.hazard is None:
            self.loaded.add(request.step.key)
            while self._spares:  # they lack the step
                self.discard(self._spares.pop())
        return reply

    def take(self, count: int) -> list[Process]:
        self.pump()
        for spare in [spare for spare in self._spares if spare.code is not None]:
            self._spares.remove(spare)
            self.discard(spare)
        self.stock(count)
        taken, self._spares = self._spares[:count], self._spares[count:]
        return taken

    def stock(self, count: int) -> None:
        """Has `count` ranks forked ahead of need. They wait, and know nothing of any test."""
        while len(self._spares) < count:
            self._spares.append(self._fork())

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
        for process in list(self._processes.values()):
            self.discard(process)
        shutil.rmtree(self.directory, ignore_errors=True)
        # Unmapping torch takes a while, which the run need not wait for.
        with contextlib.suppress(RuntimeError):  # the interpreter is ending
            threading.Thread(target=self._collect, name="distgpu-reaper", daemon=True).start()

    def _collect(self) -> None:
        with contextlib.suppress(ChildProcessError):
            self._wait()

    def _fork(self) -> Process:
        control, watch = socket.socketpair(), socket.socketpair()
        stdout, stderr = os.pipe(), os.pipe()
        theirs = [control[1].detach(), watch[1].detach(), stdout[1], stderr[1]]
        token = next(self._tokens)
        self.channel.send(Fork(token), theirs)
        for fd in theirs:
            os.close(fd)
        os.set_blocking(stdout[0], False)
        os.set_blocking(stderr[0], False)
        stack = server.stack_file(self.directory, token)
        process = Process(
            token, Channel(control[0]), Channel(watch[0]), stdout[0], stderr[0], stack
        )
        self._processes[token] = process
        return process

    def _note(self, message: object) -> None:
        if isinstance(message, Forked) and message.token in self._processes:
            self._processes[message.token].pid = message.pid
        elif isinstance(message, Reaped) and message.token in self._processes:
            self._processes[message.token].code = message.code
        elif isinstance(message, Reaped):  # discarded before it had made its file
            with contextlib.suppress(FileNotFoundError):
                os.unlink(server.stack_file(self.directory, message.token))
