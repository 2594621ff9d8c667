"""The template process: forks ranks, reaps them, and leaves nothing alive when it ends."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ..._core import coverage, procfs
from ..._core.channel import Channel, readable
from ..._core.debug import log
from ..._core.messages import Fork, Forked, ForkTemplate, Prepare, Reaped, Signal, Sweep
from ..._rank import exits, main
from . import hazards, keeper, pages, preparing

_ITSELF = -1  # the token with which a template tells its own process id
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def command(function: Callable[..., object], *arguments: object) -> list[str]:
    """The command that calls `function` in a new interpreter, which finds the modules we do."""
    code = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
        f"from {function.__module__} import {function.__name__} as entry; entry(*arguments)"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code, json.dumps([list(map(str, sys.path)), arguments])]


def write_traceback(fd: int) -> None:
    """Writes the exception in flight. In a fork of pytest, `sys.stderr` is pytest's."""
    os.write(fd, traceback.format_exc().encode(errors="backslashreplace"))


def stack_file(directory: str, token: int) -> str:
    return f"{directory}/stack-{token}"


def start(fd: int, directory: str, supervisor: int) -> NoReturn:
    """Makes a template, under its keeper, of a new interpreter."""
    serve(fd, directory, keeper.detach(fd, directory, supervisor))


def serve(fd: int, directory: str, parent: int) -> NoReturn:
    """Makes this process a template, which talks over the socket `fd` and ends with `parent`."""
    try:
        os.setsid()
        procfs.adopt_orphans()
        faulthandler.register(exits.STACK_SIGNAL, 2, all_threads=False)
        coverage.stop_inherited()
        exits.forget_inherited_handlers()
        channel = Channel(fd)
        channel.send(Forked(_ITSELF, os.getpid()))
        # For the ranks. gloo's event loop spins while another thread holds a connection's lock
        # (`Pair::handleEvents` in gloo/transport/tcp/pair.cc), and so must not take its core.
        with procfs.without_preempting():
            _Server(channel, directory, parent).run()
    except BaseException:
        write_traceback(2)
    finally:
        exits.leave(1)


class _Server:
    """The template's loop: answers the supervisor, and reaps ranks."""

    def __init__(self, channel: Channel, directory: str, parent: int) -> None:
        self._channel = channel
        self._directory = directory
        self._parent = parent
        self._pid = os.getpid()
        self._ranks: dict[int, int] = {}  # tokens by process id
        self._own: set[int] = set()  # other templates, and children that imports started
        self._huge_pages = pages.HugePages()
        self._written_pages = pages.WrittenPages(directory)
        self._wakeup = os.pipe()
        self._handlers: dict[int, Any] = {}

    def run(self) -> None:
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        self._take_signals()
        procfs.signal_on_parent_death(signal.SIGHUP)
        try:
            gc.freeze()  # a collection in a rank would copy every page that holds an object
            while os.getppid() == self._parent and not self._channel.ended:
                if self._wakeup[0] in readable([self._channel.fileno(), self._wakeup[0]], 0.5):
                    os.read(self._wakeup[0], 4096)
                self._reap()
                for message in self._channel.drain():
                    self._handle(message)
        except BaseException:
            write_traceback(2)
        finally:
            self._end()

    def _take_signals(self) -> None:
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            # Ranks get back the handlers that pytest, or an import, had set.
            if (old := signal.signal(number, self._on_signal)) != self._on_signal:
                self._handlers[number] = signal.SIG_DFL if old is None else old

    def _on_signal(self, number: int, frame: object) -> None:
        # SIGHUP also comes when the thread that started us ends.
        orphaned = os.getppid() != self._parent
        if os.getpid() == self._pid and (number == signal.SIGTERM or orphaned):
            self._end()

    def _handle(self, message: object) -> None:
        if isinstance(message, Fork):
            self._fork(message, self._channel.take_fds(4))
        elif isinstance(message, ForkTemplate):
            self._fork_template(message, *self._channel.take_fds(2))
        elif isinstance(message, Signal):
            for pid in [pid for pid, token in self._ranks.items() if token == message.token]:
                os.kill(pid, message.number)
        elif isinstance(message, Sweep):
            keeper.sweep({*self._ranks, *self._own})
        elif isinstance(message, Prepare):
            before = procfs.children()
            prepared = preparing.prepare(message, self._channel.fileno())
            self._own |= procfs.children() - before
            self._take_signals()
            self._huge_pages = pages.HugePages()
            gc.freeze()
            self._channel.send(prepared)

    def _fork(self, message: Fork, fds: list[int]) -> None:
        self._huge_pages.before_fork()
        try:
            pid = hazards.fork()
        except OSError:  # one test's trouble: it looks like a rank that died at once
            write_traceback(fds[3])
            self._channel.send(Reaped(message.token, 1))
        else:
            if pid == 0:
                self._become_rank(message, fds)
            self._ranks[pid] = message.token
            log.debug("forked %d", pid)
            self._channel.send(Forked(message.token, pid))
        for fd in fds:
            os.close(fd)

    def _fork_template(self, message: ForkTemplate, channel: int, errors: int) -> None:
        try:
            if (pid := hazards.fork()) == 0:
                try:
                    self._stop_serving()
                    os.dup2(errors, 2)
                    serve(channel, message.directory, self._pid)
                finally:
                    exits.leave(1)
            self._own.add(pid)
        except OSError:
            write_traceback(errors)
        os.close(channel)
        os.close(errors)

    def _stop_serving(self) -> None:
        """Undoes, in a fork, what made this process a template."""
        signal.set_wakeup_fd(-1)
        faulthandler.unregister(exits.STACK_SIGNAL)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._channel.close()  # with the descriptors of ranks that are still to be forked
        for fd in self._wakeup:
            os.close(fd)

    def _become_rank(self, message: Fork, fds: list[int]) -> NoReturn:
        try:
            survey = self._written_pages.in_rank(message.token)
            stack = stack_file(self._directory, message.token)
            os.setpgid(0, 0)
            self._stop_serving()
            if message.hash_seed is not None:
                for fd in fds:
                    os.set_inheritable(fd, True)
                env = {**os.environ, "PYTHONHASHSEED": str(message.hash_seed)}
                os.execve(sys.executable, command(main.serve, fds, stack, self._pid), env)
            main.serve(fds, stack, self._pid, survey)
        except BaseException:
            write_traceback(fds[3])
        finally:
            exits.leave(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._own.discard(pid)
                if pid in self._ranks:
                    kill_group(pid)
                    code = os.waitstatus_to_exitcode(status)
                    log.debug("reaped %d, code %d", pid, code)
                    token = self._ranks.pop(pid)
                    self._channel.send(Reaped(token, code))
                    self._written_pages.reaped(token)

    def _end(self) -> NoReturn:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
            for pid in self._ranks:
                kill_group(pid)
            keeper.sweep(set())
            if self._channel.ended or os.getppid() != self._parent:  # else it is still in use
                shutil.rmtree(self._directory, ignore_errors=True)
            self._channel.hang_up()  # tells the supervisor that all is gone
        finally:
            exits.leave(0)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
