"""A child's connection to the watcher, which also tells the watcher how the child ends."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import functools
import os
import signal
import socket
import threading
from typing import NoReturn

from .._check.load import Load
from .._core import notices, procfs
from .._core.channel import Channel
from .._core.messages import Probe
from .._core.simulation import Simulation
from .._rank.watcher import snapshot
from . import usage
from .messages import Exiting, Hello, socket_path

_LONGEST_GOODBYE = 5.0  # seconds


class Connection:
    """Sends this process's news, and answers the watcher's probes in a thread."""

    def __init__(self, simulation: Simulation) -> None:
        """Raises OSError if the watcher has gone."""
        end = socket.socket(socket.AF_UNIX)
        self._channel = Channel(end)
        try:
            with socket_path(simulation.directory) as path:
                end.connect(path)
        except OSError:
            end.close()
            raise
        self._measures = simulation.measure
        self._released = threading.Event()
        self._is_open = True
        theirs, self._status = os.pipe()
        _write_status_at_exit(self._status)
        self._channel.send(Hello(simulation.owner), [theirs])
        os.close(theirs)
        # Not a threading.Thread, so that programs which count or join threads do not meet it.
        _thread.start_new_thread(self._answer, (threading.main_thread().ident or 0,))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the program has closed our socket
            self._channel.send(message)

    def _answer(self, main: int) -> None:
        load = Load()
        try:
            while isinstance(self._channel.receive(), Probe):
                self._send_usage()
                self.send(snapshot(main, load))
        except EOFError:
            if self._is_open:  # the watcher was killed, and nobody else would end this process
                os.kill(os.getpid(), signal.SIGKILL)
        except OSError:
            pass  # the program has closed our socket
        finally:
            with contextlib.suppress(OSError):
                self._channel.close()
            self._released.set()

    def _send_usage(self) -> None:
        if self._measures:
            self.send(usage.so_far())

    def say_goodbye(self, status: int | None = None) -> None:
        """Waits until the watcher lets this process exit."""
        if not self._released.is_set():
            self._send_usage()
            self.send(Exiting())
            self._released.wait(_LONGEST_GOODBYE)
        if status is not None:
            with contextlib.suppress(OSError):
                os.write(self._status, bytes([status % 256]))

    def drop(self) -> None:
        """Lets go of the connection. In a fork, the parent's stays as it is."""
        self._is_open = False
        # The C library still holds this descriptor, so its number must not be used again.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), self._status, inheritable=False)

    def drop_in_fork(self) -> None:
        self.drop()
        self._channel.close()


current: Connection | None = None


def connect(simulation: Simulation) -> Connection:
    """This process's connection, which is made if there is none. Raises OSError."""
    global current
    if current is None:
        _watch_exits()
        current = Connection(simulation)
    return current


def disconnect() -> None:
    """To the watcher, this process has then ended with no exit status."""
    global current
    if current:
        current.say_goodbye()
        current.drop()
        notices.forward_to()
    current = None


def _write_status_at_exit(fd: int) -> None:
    """Has the exit status written to `fd`, as one byte.

    Only a parent can wait for the status, and Python's exit handlers are not told it. glibc's
    on_exit(3) calls `function(status, argument)`, and fputc(3) takes just those two.
    """
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    libc.on_exit(libc.fputc, ctypes.c_void_p(libc.fdopen(fd, b"w")))


@functools.cache
def _watch_exits() -> None:
    leave = os._exit

    def at_exit() -> None:
        if current:
            current.say_goodbye()

    def _exit(status: int) -> NoReturn:  # as the forks of multiprocessing end
        try:
            if current:
                current.say_goodbye(status)
        finally:
            leave(status)

    def in_fork() -> None:
        global current
        if current:
            current.drop_in_fork()
        current = None

    atexit.register(at_exit)
    os._exit = _exit
    procfs.in_forks(in_fork)
