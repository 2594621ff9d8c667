"""A thread in each rank that tells the supervisor what the others are doing."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from time import process_time
from types import FrameType

from .. import _procfs, _torch_private
from .._channel import Channel
from .._messages import Frame, Probe, Snapshot
from . import call_log, collectives

_C10D = "torch.distributed.distributed_c10d"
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
    others = [f for f in active.values() if f not in waits and not _waits_for_threads(f)]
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
    # A remote call can start a collective at any time, in a thread that we cannot see yet.
    waiting = bool(waits) and not others and not _torch_private.serves_rpc()
    return Snapshot(
        tuple(reversed(stack[:200])), process_time(), runnable, waiting, call_log.timeouts()
    )


def _waits_for_peers(frame: FrameType) -> bool:
    if frame.f_globals is not vars(collectives):
        # With the check off, `Work.wait` has no frame of its own.
        unseen = not collectives.is_attached() and frame.f_globals.get("__name__") == _C10D
        return unseen or _torch_private.waits_natively(frame)
    if frame.f_code.co_name == "wait":
        limits = [*frame.f_locals.get("limit", ()), *frame.f_locals.get("named_limit", {}).values()]
        return not any(map(_expires, limits))
    # This one waits in its kernel. Its limit is in the log.
    return getattr(frame.f_locals.get("operator"), "name", "") == "monitored_barrier"


def _expires(limit: object) -> bool:
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    return isinstance(seconds, int | float) and 0 < seconds < call_log.test_timeout


def _waits_for_threads(frame: FrameType) -> bool:
    """Only another thread can wake it: an idle pool, or an untimed join, queue, event or future."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "concurrent.futures.thread":
        return name == "_worker"
    return (
        module == "threading"
        and name in ("join", "wait", "_wait_for_tstate_lock")
        and frame.f_locals.get("timeout") in (None, -1)
    )


def _is_bystander(frame: FrameType) -> bool:
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(frame)]
    entry = next((name for name in reversed(modules) if name != "threading"), "")
    return entry.startswith(_BYSTANDERS)
