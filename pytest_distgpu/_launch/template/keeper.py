"""The keeper: a process above a template, which cleans up if the template or pytest is killed.

It is no child of pytest, so tests that count or kill their children meet none of our processes.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from typing import NoReturn

from ..._core import procfs
from ..._core.channel import Channel
from ..._rank import exits, loading
from . import hazards

_LOOK_EVERY = 0.1  # seconds


def detach(fd: int, directory: str, supervisor: int) -> int:
    """Forks a keeper, and a template under it. The calling process exits.

    Only the template returns, with the keeper's process id.
    """
    # Its own session: signals from the terminal go to pytest alone, which then ends us.
    os.setsid()
    if hazards.fork():
        exits.leave(0)
    keeper = os.getpid()
    procfs.adopt_orphans()
    if template := hazards.fork():
        _keep(template, fd, directory, supervisor)
    loading.belongs_to(directory)
    return keeper


def sweep(spared: set[int]) -> None:
    """Kills a subreaper's descendants. Each death hands it the next generation."""
    while strays := procfs.children() - spared:
        for pid in strays:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        for pid in strays:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _keep(template: int, fd: int, directory: str, supervisor: int) -> NoReturn:
    def look(number: int, frame: object) -> None:
        if number == signal.SIGTERM or not _is_alive(supervisor):
            # First, so that it is gone once the last holder of pytest's output is.
            shutil.rmtree(directory, ignore_errors=True)
            os.kill(template, signal.SIGTERM)  # where the sweep cannot find it
            raise SystemExit

    # The socket stays open, so that the supervisor hears of a loss only after the sweep.
    channel = Channel(fd)
    try:
        for other in procfs.open_files().keys() - {fd}:
            with contextlib.suppress(OSError):
                os.close(other)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, look)
        signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY, _LOOK_EVERY)
        while os.wait()[0] != template:
            pass
    finally:
        try:
            for number in (signal.SIGALRM, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            sweep(set())
            if not _is_alive(supervisor):
                shutil.rmtree(directory, ignore_errors=True)
                loading.remove_temporary_files(directory)
            channel.hang_up()
        finally:
            exits.leave(0)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return not file.read().rpartition(b") ")[2].startswith(b"Z")
    return True
