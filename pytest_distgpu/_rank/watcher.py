"""A thread in each rank that tells the supervisor what the others are doing."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from io import FileIO
from itertools import islice
from signal import ITIMER_REAL, getitimer
from time import process_time
from traceback import walk_stack
from types import CodeType, FrameType

from .._check import call_log, kernels
from .._core import torch_private
from .._core.channel import Channel
from .._core.messages import Frame, Probe, Snapshot
from .._core.procfs import LINUX

_DEEPEST = 200
_THREADS = "/proc/self/task"
# This thread runs during the test, and must not call its mocks of open() or os.listdir().
_list_threads = functools.partial(os.listdir, _THREADS)
_SIMULATION = f"{str(__package__).rpartition('.')[0]}._simulate."
_C10D = "torch.distributed.distributed_c10d"
# Threads that start in these modules never make a collective.
_BYSTANDERS = (
    "tqdm",
    "multiprocessing.queues",
    "torch.utils.data",
    "torch._inductor",
    torch_private.SUITE_MODULE,
)


def start(channel: Channel, last_words: Callable[[], object | None]) -> None:
    # Not a threading.Thread, so that tests which count or join threads do not meet it.
    _thread.start_new_thread(_answer, (channel, _thread.get_ident(), last_words))


def _answer(channel: Channel, main: int, last_words: Callable[[], object | None]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while isinstance(probe := channel.receive(), Probe):
            if probe.last and (message := last_words()):
                channel.send(message)
            channel.send(_snapshot(main))


def _snapshot(main: int) -> Snapshot:
    places, waiting = _look(main)
    # A remote call can start a collective at any time, in a thread that we cannot see yet.
    waiting = waiting and not torch_private.serves_rpc()
    stack = tuple(Frame(code.co_filename, line or 0, code.co_name) for code, line in places[::-1])
    runnable = waiting and _has_runnable_thread()
    return Snapshot(stack, process_time(), runnable, waiting, call_log.timeouts())


def _look(main: int) -> tuple[list[tuple[CodeType, int]], bool]:
    """The most telling stack, innermost first, and whether only a peer can wake the rank.

    A frame that we hold keeps its locals alive after its function has returned, and a test may
    check that they are freed. So this is brief, and does nothing that gives up the GIL.
    """
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    active = [f for ident, f in frames.items() if ident == main or not _is_bystander(f)]
    waits = [frame for frame in active if _waits_for_peers(frame)]
    others = [frame for frame in active if frame not in waits and not _is_idle_worker(frame)]
    # A bystander or a signal handler makes no collective, but may wake a thread that does.
    may_be_woken = len(active) < len(frames) or _expires(getitimer(ITIMER_REAL)[0])
    stuck = not others or (not may_be_woken and all(map(_waits_for_threads, others)))
    shown = frames[main] if frames[main] in waits or not waits else waits[0]
    places = [(frame.f_code, line) for frame, line in islice(walk_stack(shown), _DEEPEST)]
    return places, bool(waits) and stuck


def _has_runnable_thread() -> bool:
    me = str(_thread.get_native_id())
    for thread in _list_threads() if LINUX else ():
        with contextlib.suppress(OSError), FileIO(f"{_THREADS}/{thread}/stat") as file:
            head, _, rest = file.readall().rpartition(b") ")
            # gloo's loop wakes 100 times a second, with or without work.
            if rest[:1] in (b"R", b"D") and thread != me and not head.endswith(b"gloo_tcp_loop"):
                return True
    return False


def _waits_for_peers(frame: FrameType) -> bool:
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_SIMULATION):
        frame = frame.f_back  # it stands in for C++
    if frame.f_globals is not vars(kernels):
        # With the check off, `Work.wait` has no frame of its own.
        unseen = not kernels.is_attached() and frame.f_globals.get("__name__") == _C10D
        return unseen or torch_private.waits_natively(frame)
    if frame.f_code.co_name == "wait":
        limits = [*frame.f_locals.get("limit", ()), *frame.f_locals.get("named_limit", {}).values()]
        return not any(map(_expires, limits))
    # This one waits in its kernel. Its limit is in the log.
    return getattr(frame.f_locals.get("operator"), "name", "") == "monitored_barrier"


def _expires(limit: object) -> bool:
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    return isinstance(seconds, int | float) and 0 < seconds < call_log.test_timeout


def _is_idle_worker(frame: FrameType) -> bool:
    in_pool = frame.f_globals.get("__name__") == "concurrent.futures.thread"
    return in_pool and frame.f_code.co_name == "_worker"


def _waits_for_threads(frame: FrameType) -> bool:
    """In an untimed wait for a thread, a queue, an event or a future."""
    return (
        frame.f_globals.get("__name__") == "threading"
        and frame.f_code.co_name in ("join", "wait", "_wait_for_tstate_lock")
        and frame.f_locals.get("timeout") in (None, -1)
    )


def _is_bystander(frame: FrameType) -> bool:
    modules = [f.f_globals.get("__name__", "") for f, _ in walk_stack(frame)]
    entry = next((name for name in reversed(modules) if name != "threading"), "")
    return entry.startswith(_BYSTANDERS)
