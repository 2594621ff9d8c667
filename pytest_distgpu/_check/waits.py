"""Looks at a rank's threads, and says what they wait for."""

from __future__ import annotations

import _thread
import sys
from datetime import timedelta
from itertools import islice
from signal import ITIMER_REAL, getitimer
from traceback import walk_stack
from types import CodeType, FrameType
from typing import NamedTuple

from .._core import torch_private
from .._core.messages import Frame, Within
from .._core.stacks import is_harness
from . import c10d_private, terms

_DEEPEST = 200
_FOR_PEERS: tuple[Within, ...] = ("handle", "call", "operator", "new_group")
_CONNECTS = (c10d_private.C10D, "torch.distributed.rendezvous")
# Threads that start in these modules never make a collective.
_BYSTANDERS = (
    "tqdm",
    "multiprocessing.queues",
    "torch.utils.data",
    "torch._inductor",
    torch_private.SUITE_MODULE,
)

# Our wrappers of torch put their code here, with what a thread that stands in it is doing.
markers: dict[CodeType, Within] = {}
# The threads in a wait whose limit comes before the test's timeout.
timed: set[int] = set()


class Look(NamedTuple):
    """The fields of a Snapshot that the threads' stacks give."""

    stack: tuple[Frame, ...]
    waiting: bool
    within: Within
    timed: bool
    alone: bool


def look(main: int) -> Look:
    """Looks at every thread but the caller's. The stack is that of one that waits, or of `main`."""
    places, within, waiting, alone = _look(main)
    stack = tuple(Frame(code.co_filename, line or 0, code.co_name) for code, line in places[::-1])
    # A remote call can start a collective at any time, in a thread that we cannot see yet.
    closed = not torch_private.serves_rpc()
    return Look(stack, waiting and closed, within, bool(timed), alone and closed)


def _look(main: int) -> tuple[list[tuple[CodeType, int]], Within, bool, bool]:
    # A frame that we hold keeps its locals alive after its function has returned, and a test may
    # check that they are freed. So this is brief, and does nothing that gives up the GIL.
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    active = {i: _within(f) for i, f in frames.items() if i == main or not _is_bystander(f)}
    waits = [i for i, within in active.items() if within in _FOR_PEERS and i not in timed]
    others = [frames[i] for i in active if i not in waits and not _is_idle_worker(frames[i])]
    # A bystander or a signal handler makes no collective, but may wake a thread that does.
    may_be_woken = len(active) < len(frames) or expires(getitimer(ITIMER_REAL)[0])
    stuck = not others or (not may_be_woken and all(map(_waits_for_threads, others)))
    shown = main if main in waits or not waits else waits[0]
    places = [(frame.f_code, line) for frame, line in islice(walk_stack(frames[shown]), _DEEPEST)]
    alone = all(frame is frames[main] for frame in others)
    return places, active[shown], bool(waits) and stuck, alone


def _within(frame: FrameType) -> Within:
    """What the thread whose innermost frame this is stands in."""
    marked: Within | None = None
    # Frames of ours stand in for C++, so the outermost marker is what the thread has called.
    while frame.f_back and is_harness(frame.f_code.co_filename):
        marked = markers.get(frame.f_code, marked)
        frame = frame.f_back
    module = c10d_private.module_of(frame)
    if marked:
        return "call" if marked == "handle" and module == c10d_private.C10D else marked
    if module == c10d_private.C10D and not markers:
        return "call"  # with the check off, `Work.wait` has no frame of its own
    if module in _CONNECTS:
        return "new_group" if markers and c10d_private.connects_a_subgroup(frame) else "store"
    return "handle" if torch_private.waits_natively(frame) else "other"


def expires(limit: object) -> bool:
    """Whether a limit, in seconds or as a timedelta, runs out before the test's timeout."""
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    return isinstance(seconds, int | float) and 0 < seconds < terms.current.timeout


def _is_idle_worker(frame: FrameType) -> bool:
    in_pool = frame.f_globals.get("__name__") == "concurrent.futures.thread"
    return in_pool and frame.f_code.co_name == "_worker"


def _waits_for_threads(frame: FrameType) -> bool:
    """Whether it is in an untimed wait for a thread, a queue, an event or a future."""
    return (
        frame.f_globals.get("__name__") == "threading"
        and frame.f_code.co_name in ("join", "wait", "_wait_for_tstate_lock")
        and frame.f_locals.get("timeout") in (None, -1)
    )


def _is_bystander(frame: FrameType) -> bool:
    modules = [f.f_globals.get("__name__", "") for f, _ in walk_stack(frame)]
    entry = next((name for name in reversed(modules) if name != "threading"), "")
    return entry.startswith(_BYSTANDERS)
