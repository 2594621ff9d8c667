"""A thread in each rank that tells the supervisor what the others are doing."""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable

from .._check import groups, waits
from .._check.load import Load
from .._core.channel import Channel
from .._core.messages import Probe, Snapshot


def start(channel: Channel, last_words: Callable[[], object | None]) -> None:
    """Starts the thread that answers probes. `last_words` gives a message for the last one."""
    # Not a threading.Thread, so that tests which count or join threads do not meet it.
    _thread.start_new_thread(_answer, (channel, _thread.get_ident(), last_words))


def _answer(channel: Channel, main: int, last_words: Callable[[], object | None]) -> None:
    load = Load()
    with contextlib.suppress(EOFError, OSError):
        while isinstance(probe := channel.receive(), Probe):
            if probe.last and (message := last_words()):
                channel.send(message)
            channel.send(snapshot(main, load))


def snapshot(main: int, load: Load) -> Snapshot:
    """What the other threads are doing. `main` is the id of the thread that runs the program."""
    stack, waiting, within, timed, alone = waits.look(main)
    # Connecting a group polls a store, which says nothing of progress.
    runnable = waiting and load.has_runnable_thread() and within != "new_group"
    return Snapshot(stack, load.cpu(), runnable, waiting, groups.timeouts(), within, timed, alone)
