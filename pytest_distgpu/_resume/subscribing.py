"""The rank's side of being watched: it sends its seccomp listener to the `FileWatcher`."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import resource
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import seccomp
from .seccomp import Effect

# Far above the descriptors of a child program, which inherits the exemption of this number.
_STACK_DESCRIPTOR = 700


def stack_signal() -> int:
    """Returns the signal at which a thread writes its stack. No library is known to use it."""
    return signal.SIGRTMAX - 3


class Subscription(NamedTuple):
    """What a rank needs to be watched."""

    folder: str  # holds the watcher's socket
    effects: frozenset[Effect]
    slow_threads: int | None  # the rank whose background threads are to go last


@contextlib.contextmanager
def socket_address(folder: str) -> Iterator[str]:
    """Yields a short name for the socket in `folder`: an address holds only 107 bytes."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def subscribe(subscription: Subscription, rank: int) -> None:
    """Has the watcher see the calls of this process, its threads and its children from now on."""
    memory = os.memfd_create("distgpu-stacks")
    stacks = fcntl.fcntl(memory, fcntl.F_DUPFD_CLOEXEC, _STACK_DESCRIPTOR)
    os.close(memory)
    faulthandler.register(stack_signal(), stacks, all_threads=False)
    _restart_interrupted_calls()
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line,
        socket_address(subscription.folder) as address,
    ):
        line.connect(address)
        listener = seccomp.stop_at(subscription.effects, exempt=stacks)
        # Until this is sent, a read would wait for ever, and socket.send_fds() imports a module.
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("ii", listener, stacks)
        line.sendmsg([f"{rank} {os.getpid()}".encode()], [rights])
        os.close(listener)
    if subscription.slow_threads == rank:
        threading.setprofile(_give_way)


def _restart_interrupted_calls() -> None:
    """Gives SA_RESTART to the job's signal handlers, which Python installs without it.

    A signal interrupts a call that is being held (seccomp_unotify(2)), so `os.rename` would raise
    an error that it never raises on a disk. SIGINT must still end any wait.
    """
    install = signal.signal

    def restart_after(number: int) -> None:
        if number != signal.SIGINT and callable(signal.getsignal(number)):
            signal.siginterrupt(number, False)

    def install_restarting(signalnum: int, handler: Any) -> Any:
        previous = install(signalnum, handler)
        restart_after(signalnum)
        return previous

    signal.signal = install_restarting
    for number in signal.valid_signals():
        restart_after(number)


_switches = threading.local()


def _give_way(*_: object) -> None:
    """A profile function that lets all other writers go first whenever its thread has woken up.

    To hold the thread at its next change can be too late: `torch.save` keeps the GIL meanwhile, so
    the main thread could not get ahead.
    """
    if _sleeps() != getattr(_switches, "count", None):
        with contextlib.suppress(OSError):
            os.mkdir("")  # is held like any change, but without the GIL, and then does nothing
        _switches.count = _sleeps()


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
