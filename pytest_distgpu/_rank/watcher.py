"""A thread in each rank that tells the supervisor what the others are doing."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from time import process_time
from types import FrameType

from .. import _procfs, _torch_private
from .._channel import Channel
from .._messages import Frame, Probe, Snapshot
from . import call_log, collectives

# Threads that start in these modules never make a collective.
_BYSTANDERS = (
    "tqdm",
    "multiprocessing.queues",
    "torch.utils.data",
    "torch._inductor",
    _torch_private.SUITE_MODULE,
)


def start(channel: Channel, last_words: Callable[[], object | None]) -> None:
    # Not a threading.Thread, so that tests which count or join threads do not meet it.
    _thread.start_new_thread(_answer, (channel, threading.get_ident(), last_words))


def _answer(channel: Channel, main: int, last_words: Callable[[], object | None]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while isinstance(probe := channel.receive(), Probe):
            if probe.last and (message := last_words()):
                channel.send(message)
            channel.send(_snapshot(main))


def _snapshot(main: int) -> Snapshot:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    active = {ident: f for ident, f in frames.items() if ident == main or not _is_bystander(f)}
    waits = [frame for frame in active.values() if _waits_for_peers(frame)]
    others = [f for f in active.values() if f not in waits and not _joins_thread(f)]
    shown = frames[main] if frames[main] in waits or not waits else waits[0]
    stack = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(shown)
    ]
    me = threading.get_native_id()
    runnable = any(
        # gloo's loop wakes 100 times a second, with or without work.
        task.state in "RD" and task.id != me and task.name != "gloo_tcp_loop"
        for task in _procfs.threads()
    )
    waiting = bool(waits) and not others
    return Snapshot(
        tuple(reversed(stack[:200])), process_time(), runnable, waiting, call_log.timeouts()
    )


def _waits_for_peers(frame: FrameType) -> bool:
    if frame.f_code is collectives.wait.__code__:
        limits = [*frame.f_locals["limit"], *frame.f_locals["named_limit"].values()]
        return not any(limits)
    return _torch_private.waits_natively(frame)


def _joins_thread(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == "threading"
        and frame.f_code.co_name in ("join", "_wait_for_tstate_lock")
        and frame.f_locals.get("timeout") in (None, -1)
    )


def _is_bystander(frame: FrameType) -> bool:
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(frame)]
    entry = next((name for name in reversed(modules) if name != "threading"), "")
    return entry.startswith(_BYSTANDERS)
