"""Follows the handles that reach Python: which call each stands for, and when it is waited for.

The kernels see a call start. Only the method of ProcessGroup that made it sees its handle.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, finalize

from .._core import torch_private
from . import buffers, c10d_private, call_log, call_sites, jitter, waits
from .calls import How
from .log_format import LOG_BATCH_END, LOG_ERROR, LOG_HANDLED, LOG_WAIT, POINT_TO_POINT, Entry
from .patches import Function, Patches
from .races import Event
from .signatures import Operator

# After these, the wait may be made in C++ or on the GPU, out of our sight.
_HANDS_OVER = ("get_future_result", "synchronize", "block_current_stream", "boxed")
_FUTURE_HANDS_OVER = ("then", "add_done_callback")
_COLLECTIVE = How(False), How(True)


@dataclass
class _Ticket:
    """What a handle stands for. A batch has one ticket, as it has one handle on NCCL."""

    position: int = 0  # of its latest call
    event: Event | None = None


class _Thread(threading.local):
    from_python = False  # inside a method of ProcessGroup
    coalescing = False
    batch_left = 0  # calls that batch_isend_irecv() has yet to make
    batch: _Ticket | None = None
    ticket: _Ticket | None = None  # of the last call


_thread = _Thread()
_strict_patches = Patches()
_tickets: WeakKeyDictionary[Any, tuple[int, _Ticket]] = WeakKeyDictionary()


def install(patches: Patches) -> None:
    import torch.distributed as dist

    for name in c10d_private.CALL_METHODS:
        patches.wrap_virtual(dist.ProcessGroup, name, _calling)
    patches.wrap_virtual(dist.ProcessGroup, c10d_private.START_BATCH, _starting_batch)
    patches.wrap_virtual(dist.ProcessGroup, c10d_private.END_BATCH, _ending_batch)
    patches.wrap(dist.Work, "wait", _waiting)
    patches.wrap(dist.Work, "is_completed", _polling)
    for name in _HANDS_OVER:
        patches.wrap_virtual(dist.Work, name, _handing_over)
    patches.wrap_virtual(dist.Work, "get_future", _taking_future)
    future = torch_private.future_class()
    patches.wrap(future, "wait", _waiting)
    patches.wrap(future, "value", _reading_value)


def _follow_futures(patches: Patches) -> None:
    """Under strict, the other ways of waiting for a future have to be seen too."""
    future = torch_private.future_class()
    patches.wrap(future, "done", _polling)
    for name in _FUTURE_HANDS_OVER:
        patches.wrap(future, name, _handing_over)
    for name in c10d_private.TAKE_FUTURES:
        patches.wrap(c10d_private.core(), name, _handing_over)


def configure(strict: bool) -> None:
    """Drops the handles of an earlier test, whose positions are those of another log."""
    _tickets.clear()
    _strict_patches.undo()
    if strict:
        _follow_futures(_strict_patches)


def how(operator: Operator, caller: FrameType | None) -> How:
    """The way by which the call that a kernel has just been given came."""
    from_python = _thread.from_python
    if operator.name not in POINT_TO_POINT:
        return _COLLECTIVE[from_python]
    if size := c10d_private.batch_size(call_sites.find(caller)[1]):
        _thread.batch_left = (_thread.batch_left or size) - 1
    return How(from_python, bool(size) or _thread.coalescing)


def started(entry: Entry, operator: Operator, arguments: Sequence[Any]) -> None:
    """Takes note of a call that has just been logged."""
    event = buffers.started(entry, operator, arguments) if call_log.strict else None
    if entry.call.blocking or not (_thread.from_python or entry.call.batched):
        return
    ticket = _thread.ticket = (entry.call.batched and _thread.batch) or _Ticket()
    ticket.position, ticket.event = entry.position, event
    if entry.call.batched:
        _thread.batch = ticket
        if not _thread.batch_left and not _thread.coalescing:
            _end_batch()


def _end_batch() -> None:
    if _thread.batch:
        call_log.write(LOG_BATCH_END)
    _thread.batch, _thread.batch_left, _thread.coalescing = None, 0, False


def _calling(plain: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _thread.from_python, _thread.ticket = True, None
        try:
            work = plain(*args, **kwargs)
        except BaseException:
            _end_batch()
            raise
        finally:
            _thread.from_python = False
        if _thread.ticket and work is not None:
            _tickets[work] = _thread.ticket.position, _thread.ticket
        return work

    return call


def _starting_batch(plain: Function) -> Function:
    def start_batch(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        plain(*args, **kwargs)
        _thread.coalescing, _thread.ticket = True, None

    return start_batch


def _ending_batch(plain: Function) -> Function:
    def end_batch(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        ticket = _thread.ticket
        _end_batch()
        work = plain(*args, **kwargs)
        if ticket and work is not None:
            _tickets[work] = ticket.position, ticket
        return work

    waits.markers[end_batch.__code__] = "operator"  # NCCL starts the batch here
    return end_batch


def _settle(work: Any, line: str) -> None:
    if found := _tickets.pop(work, None):
        position, ticket = found
        call_log.write(f"{line}{position}")
        if ticket.event:
            buffers.finished(ticket.event)


def _waiting(plain: Function) -> Function:
    def wait(work: Any, *limit: Any, **named_limit: Any) -> Any:
        __tracebackhide__ = True
        expires = (limit or named_limit) and any(
            map(waits.expires, (*limit, *named_limit.values()))
        )
        if expires:
            waits.timed.add(threading.get_ident())
        if _tickets:
            holds_up_the_test = (
                not expires and threading.get_ident() == threading.main_thread().ident
            )
            _settle(work, LOG_WAIT if holds_up_the_test else LOG_HANDLED)
        try:
            result = plain(work, *limit, **named_limit)
        except Exception:
            call_log.write(LOG_ERROR)
            raise
        finally:
            if expires:
                waits.timed.discard(threading.get_ident())
        jitter.around_call()
        return result

    waits.markers[wait.__code__] = "handle"
    return wait


def _polling(plain: Function) -> Function:
    def is_completed(work: Any) -> Any:
        __tracebackhide__ = True
        if completed := plain(work):
            _settle(work, LOG_HANDLED)
        return completed

    return is_completed


def _handing_over(plain: Function) -> Function:
    def hand_over(handles: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for handle in handles if isinstance(handles, list | tuple) else (handles,):
            if handle in _tickets:
                _settle(handle, LOG_HANDLED)
        return plain(handles, *args, **kwargs)

    return hand_over


def _taking_future(plain: Function) -> Function:
    def get_future(work: Any) -> Any:
        __tracebackhide__ = True
        future = plain(work)
        found = _tickets.get(work)
        # In backward, this is a hook that gives its future to DDP's reducer.
        if found and (event := found[1].event) and not c10d_private.is_in_backward():
            call_log.write(f"{LOG_HANDLED}{found[0]}")
            _tickets[future] = found
            # One that Python has let go of may be waited for in C++.
            finalize(future, buffers.finisher(event))
        else:
            _settle(work, LOG_HANDLED)
        return future

    return get_future


def _reading_value(plain: Function) -> Function:
    def value(future: Any) -> Any:
        __tracebackhide__ = True
        if _tickets:
            _settle(future, LOG_HANDLED)
        try:
            return plain(future)
        except Exception:
            call_log.write(LOG_ERROR)
            raise

    return value
