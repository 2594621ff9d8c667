"""Has gloo end calls as NCCL would, where it stands in for NCCL.

gloo runs two collectives at a time, fills the output of a reduce-scatter only in `wait()`, and
cancels a message whose handle is dropped (ProcessGroupGloo.cpp). A program that counts on NCCL, as
the rules let it, would get wrong values. So handles are kept here, and waited for in NCCL's order.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import defaultdict
from typing import Any

from .log_format import POINT_TO_POINT, Call, Entry

_KEPT = 1024  # of each group's collectives that no one has waited for, and of its messages

# By group, the position of each open call's handle, oldest first.
_collectives: dict[str, dict[Any, int]] = defaultdict(dict)
_messages: dict[str, dict[Any, int]] = defaultdict(dict)
_futures: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_ended: weakref.WeakSet[Any] = weakref.WeakSet()


def applies(call: Call) -> bool:
    return call.nccl and not call.on_gpu


def reset() -> None:
    _collectives.clear()
    _messages.clear()


def forget(group: str) -> None:
    """A group has been destroyed, and its handles would keep its connections open."""
    _collectives.pop(group, None)
    _messages.pop(group, None)


def _open(call: Call) -> dict[Any, int]:
    return (_messages if call.op in POINT_TO_POINT else _collectives)[call.group]


def add(entry: Entry, work: Any) -> None:
    """Takes the handle of an async call, and lets go of the oldest ones that have ended."""
    handles = _open(entry.call)
    for oldest in list(handles)[:2]:
        if len(handles) >= _KEPT or type(oldest).is_completed.__wrapped__(oldest):
            handles.pop(oldest, None)
    handles[work] = entry.position


def let_go(entry: Entry, work: Any) -> None:
    """Someone else waits for this handle."""
    _open(entry.call).pop(work, None)


def has_future(work: Any, future: Any) -> None:
    """From now on, later calls wait for this future in the handle's place.

    gloo ends a handle only after the future's callbacks (finishWorkGloo() in ProcessGroupGloo.cpp),
    and the later call may be made by one of those.
    """
    _futures[work] = future


def wait(entry: Entry, work: Any, limit: tuple[Any, ...], named_limit: dict[str, Any]) -> None:
    """Waits for a call, and so for the collectives that come before it."""
    __tracebackhide__ = True
    let_go(entry, work)
    _wait_once(work, *limit, **named_limit)
    end_those_before(entry)


def _wait_once(work: Any, *limit: Any, **named_limit: Any) -> None:
    """A second wait of gloo's would copy again, or for a message never end."""
    __tracebackhide__ = True
    if work not in _ended:
        type(work).wait.__wrapped__(work, *limit, **named_limit)
        _ended.add(work)


def end_those_before(entry: Entry) -> None:
    """Blocks until the collectives that come before a call on its communicator have ended."""
    if entry.call.batched or entry.call.op not in POINT_TO_POINT:
        _end(_collectives[entry.call.group], entry.position)


def end_all() -> None:
    for handles in list(_collectives.values()):
        _end(handles, math.inf)


def _end(handles: dict[Any, int], before: float) -> None:
    for work, position in list(handles.items()):
        if position < before and handles.pop(work, None) is not None:
            with contextlib.suppress(RuntimeError):  # that is for the call's own wait to raise
                if (future := _futures.get(work)) is None:
                    _wait_once(work)
                else:
                    type(future).wait.__wrapped__(future)
