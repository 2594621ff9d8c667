"""The one registry of handles: which call each stands for, and when it is waited for.

The kernels see a call start. Only the method of ProcessGroup that made it sees its handle.
Simulated GPUs carry out their waits through this too, and so keep it installed with the check off.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, Protocol
from weakref import WeakKeyDictionary, finalize

from .._core import torch_private
from .._core.messages import Within
from . import (
    batches,
    c10d_private,
    call_log,
    call_sites,
    in_flight,
    jitter,
    stand_in_order,
    terms,
    waits,
)
from .calls import Circumstances
from .log_format import LOG_BATCH_END, LOG_ERROR, LOG_HANDLED, LOG_WAIT, POINT_TO_POINT, Entry
from .operators import Arguments
from .patches import Function, Patches
from .stream_order import Clock

# After these, the wait may be made in C++ or on the GPU, out of our sight.
_HANDS_OVER = ("get_future_result", "boxed")
_HOLD_UP_A_STREAM = ("synchronize", "block_current_stream")


@dataclass
class _CallTicket:
    """What a handle stands for. On NCCL a batch has one ticket, as it has one handle."""

    entry: Entry  # its latest call
    gpu: int | None  # the index of the call's GPU
    event: Clock | None = None
    # NCCL keeps the memory of a message until it is sent, whatever becomes of the tensor.
    storages: list[object] = field(default_factory=list)
    settled: bool = False


class Carrier(Protocol):
    """The work of a call on simulated GPUs."""

    def wait(self, timeout: timedelta | None = None) -> None: ...

    def seen_to_end(self) -> None: ...

    def before_future(self) -> None: ...


@dataclass
class _Handle:
    """What is known of a `Work` or its future. It has no ticket if the call was not logged."""

    ticket: _CallTicket | None = None
    carrier: Carrier | None = None
    stands_in: bool = False  # it is a `Work` of gloo's in NCCL's place
    source: object = None  # the future that `then()` made this one from, kept as long as this is


class _CallInProgress(threading.local):
    from_python = False  # inside a method of ProcessGroup
    coalescing = False
    batch_left = 0  # calls that batch_isend_irecv() has yet to make
    batch: _CallTicket | None = None
    gathered: list[Any] | None = None  # the handles of a batch, where `batches.py` makes it one
    ticket: _CallTicket | None = None  # of the last call, until its handle comes
    carrier: Carrier | None = None  # the same
    blocking = 0  # the position of the last call, if torch is about to wait for it


_thread = _CallInProgress()
_known: WeakKeyDictionary[Any, _Handle] = WeakKeyDictionary()
_patches = Patches()
_markers: dict[CodeType, Within] = {}


def install() -> None:
    if not _markers:
        _wrap(_patches)
    waits.markers.update(_markers)


def uninstall() -> None:
    if not terms.gpus_are_simulated:
        _patches.undo()
        _markers.clear()


def install_for_simulated_gpus() -> None:
    terms.gpus_are_simulated = True
    if not _markers:
        _wrap(_patches)


def _wrap(patches: Patches) -> None:
    import torch.distributed as dist

    for name in c10d_private.CALL_METHODS:
        patches.wrap_virtual(dist.ProcessGroup, name, _calling)
    patches.wrap_virtual(dist.ProcessGroup, c10d_private.START_BATCH, _starting_batch)
    patches.wrap_virtual(dist.ProcessGroup, c10d_private.END_BATCH, _ending_batch)
    batches.install(patches)
    patches.wrap(dist.Work, "wait", _waiting)
    patches.wrap(dist.Work, "is_completed", _polling)
    for name in _HANDS_OVER:
        patches.wrap_virtual(dist.Work, name, _handing_over)
    for name in _HOLD_UP_A_STREAM:
        patches.wrap_virtual(dist.Work, name, _holding_up_a_stream)
    patches.wrap_virtual(dist.Work, "get_future", _taking_future)
    future = torch_private.future_class()
    patches.wrap(future, "wait", _waiting)
    patches.wrap(future, "value", _reading_value)
    patches.wrap(future, "done", _polling_future)
    patches.wrap(future, "then", _chaining)
    patches.wrap(future, "add_done_callback", _handing_over)
    for name in c10d_private.TAKE_FUTURES:
        patches.wrap(c10d_private.core(), name, _handing_over)


def reset() -> None:
    """Drops the tickets of an earlier test, whose positions are those of another log."""
    for known in list(_known.values()):
        known.ticket = None
    vars(_thread).clear()


def current_batch() -> object | None:
    """An object that stands for the batch which this thread is gathering, if it is."""
    return _thread.gathered


def is_carried_by(carrier: Carrier) -> None:
    """Has the handle of the call in progress do its waits through `carrier`."""
    if _thread.from_python:
        _thread.carrier = carrier


def _ticket_of(handle: Any) -> _CallTicket | None:
    known = _known.get(handle)
    return known.ticket if known else None


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """For a call of our own in the middle of the test's, which must not get that one's ticket."""
    before = dict(vars(_thread))
    vars(_thread).clear()
    try:
        yield
    finally:
        vars(_thread).update(before)


def circumstances(arguments: Arguments, caller: FrameType | None) -> Circumstances:
    """Those of the call that a kernel has just been given."""
    batched = False
    if arguments.operator.name in POINT_TO_POINT:
        # An old torch, or a group that keeps gloo's rules, makes a batch without coalescing.
        if size := c10d_private.batch_size(call_sites.find(caller)[1]):
            _thread.batch_left = (_thread.batch_left or size) - 1
        batched = bool(size) or _thread.coalescing
    tensor = arguments.any_tensor
    if tensor.is_cuda:
        gpu = tensor.get_device()
        return Circumstances(_thread.from_python, batched, gpu, _current_stream(gpu))
    return Circumstances(_thread.from_python, batched)


def _current_stream(gpu: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu).stream_id)


def started(entry: Entry, arguments: Arguments, how: Circumstances) -> None:
    """Takes note of a call that has just been logged."""
    call = entry.call
    event = None if terms.current.opted_out else in_flight.started(entry, arguments)
    _thread.blocking = entry.position if call.blocking else 0
    if call.blocking or not (_thread.from_python or call.batched):
        return
    ticket = _thread.batch if call.batched and call.nccl else None
    if ticket is None:
        ticket = _CallTicket(entry, how.gpu)
    ticket.entry, ticket.event = entry, event
    if call.nccl and call.op in POINT_TO_POINT and not call.on_gpu:
        ticket.storages += [tensor.untyped_storage() for tensor in arguments.first]
    _thread.ticket = ticket
    if call.batched:
        _thread.batch = ticket
        if not _thread.batch_left and not _thread.coalescing:
            _end_batch()


def _end_batch() -> None:
    if _thread.batch:
        call_log.write(LOG_BATCH_END)
    _thread.batch, _thread.batch_left, _thread.coalescing = None, 0, False
    _thread.gathered = None


def _register(work: Any, ticket: _CallTicket | None, carrier: Carrier | None) -> None:
    known = _known[work] = _Handle(ticket, carrier)
    _thread.carrier = None
    if ticket and stand_in_order.applies(ticket.entry.call):
        known.stands_in = True
        stand_in_order.add(ticket.entry, work)


def _calling(plain: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _thread.from_python, _thread.ticket, _thread.carrier = True, None, None
        try:
            work = plain(*args, **kwargs)
        except BaseException:
            _end_batch()
            raise
        finally:
            _thread.from_python = False
        if (_thread.ticket or _thread.carrier) and work is not None:
            _register(work, _thread.ticket, _thread.carrier)
        if _thread.gathered is not None:
            _thread.gathered.append(work)
        if not _thread.coalescing:
            _thread.ticket = None
        return work

    return call


def _starting_batch(plain: Function) -> Function:
    def start_batch(group: Any, device: Any) -> None:
        __tracebackhide__ = True
        if batches.are_ours(group, device):
            _thread.gathered = []
        else:
            plain(group, device)
        _thread.coalescing, _thread.ticket = True, None

    return start_batch


def _ending_batch(plain: Function) -> Function:
    def end_batch(group: Any, device: Any) -> Any:
        __tracebackhide__ = True
        ticket, gathered, _thread.ticket = _thread.ticket, _thread.gathered, None
        _end_batch()
        if batches.are_ours(group, device):
            return batches.one_handle(gathered or [])
        work = plain(group, device)
        if ticket and work is not None:
            _known[work] = _Handle(ticket)
        return work

    _markers[end_batch.__code__] = "operator"  # NCCL starts the batch here
    return end_batch


def _settle(ticket: _CallTicket | None, *, holds_up: bool = False) -> None:
    """A call has been waited for. With `holds_up`, the test does that now, and with no limit."""
    if ticket is None or ticket.settled:
        return
    ticket.settled = True
    position = ticket.entry.position
    if not holds_up:
        call_log.write(f"{LOG_HANDLED}{position}")
    elif ticket.gpu is None:
        call_log.write(f"{LOG_WAIT}{position}")
    else:
        call_log.write(f"{LOG_WAIT}{position} {_current_stream(ticket.gpu)}")
    if ticket.event:
        in_flight.finished(ticket.event)


def _note_error(ticket: _CallTicket | None) -> None:
    position = ticket.entry.position if ticket else _thread.blocking
    call_log.write(f"{LOG_ERROR}{position or ''}")


def _waiting(plain: Function) -> Function:
    def wait(work: Any, *limit: Any, **named_limit: Any) -> Any:
        __tracebackhide__ = True
        known = _known.get(work) or _Handle()
        ticket, thread = known.ticket, threading.get_ident()
        limits = (*limit, *named_limit.values())
        expires = limits and any(map(waits.expires, limits))
        if expires:
            waits.timed.add(thread)
        if ticket:
            for_the_test = thread == threading.main_thread().ident or c10d_private.is_in_backward()
            _settle(ticket, holds_up=for_the_test and not expires)
        try:
            result = True
            if known.carrier:
                known.carrier.wait(*limit, **named_limit)
            elif ticket and known.stands_in:
                in_flight.unwatched(stand_in_order.wait, ticket.entry, work, limit, named_limit)
            else:
                result = plain(work, *limit, **named_limit)
        except Exception:
            _note_error(ticket)
            raise
        finally:
            _thread.blocking = 0
            if expires:
                waits.timed.discard(thread)
        if ticket and not known.stands_in:
            in_flight.catch_up(ticket.entry)
        if ticket and not ticket.entry.call.batched:
            ticket.storages.clear()
        jitter.around_call()
        return result

    _markers[wait.__code__] = "handle"
    return wait


def _polling(plain: Function) -> Function:
    def is_completed(work: Any) -> Any:
        __tracebackhide__ = True
        if (completed := plain(work)) and (known := _known.get(work)):
            _settle(known.ticket)
            if known.carrier:
                known.carrier.seen_to_end()
            elif known.ticket:
                in_flight.catch_up(known.ticket.entry)
        return completed

    return is_completed


def _handing_over(plain: Function) -> Function:
    def hand_over(handles: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for handle in handles if isinstance(handles, list | tuple) else (handles,):
            if handle in _known and (ticket := _known[handle].ticket):
                _settle(ticket)
                stand_in_order.let_go(ticket.entry, handle)
        return plain(handles, *args, **kwargs)

    return hand_over


def _holding_up_a_stream(plain: Function) -> Function:
    def hold_up(work: Any) -> Any:
        __tracebackhide__ = True
        known = _known.get(work) or _Handle()
        if known.carrier or known.stands_in:
            work.wait()
            return None
        _settle(known.ticket)
        return plain(work)

    return hold_up


def _taking_future(plain: Function) -> Function:
    def get_future(work: Any) -> Any:
        __tracebackhide__ = True
        known = _known.get(work) or _Handle()
        if known.carrier:
            known.carrier.before_future()
        future = plain(work)
        if known.stands_in:
            stand_in_order.has_future(work, plain(work))  # another, since `future` must be freed
        if ticket := known.ticket:
            _known[future] = _Handle(ticket)
            # In backward, this is a hook that gives its future to DDP's reducer.
            if ticket.event and not c10d_private.is_in_backward():
                call_log.write(f"{LOG_HANDLED}{ticket.entry.position}")
                # One that Python has let go of may be waited for in C++.
                finalize(future, in_flight.finished, ticket.event)
            else:
                _settle(ticket)
        return future

    return get_future


def _chaining(plain: Function) -> Function:
    """On NCCL the callback follows the call, and so does a wait for its result, but no more."""

    def then(future: Any, callback: Function) -> Any:
        __tracebackhide__ = True
        ticket = _ticket_of(future)
        if ticket is None or ticket.settled or not ticket.entry.call.nccl:
            _settle(ticket)
            return plain(future, callback)
        chained = plain(future, in_flight.unchecked(callback))
        _known[chained] = _Handle(ticket, source=future)
        return chained

    return then


def _seen_to_end(future: Any) -> None:
    """NCCL's future is complete from the start, and only its wait() orders a stream."""
    ticket = _ticket_of(future)
    if ticket and not ticket.entry.call.nccl:
        _settle(ticket)


def _polling_future(plain: Function) -> Function:
    def done(future: Any) -> Any:
        __tracebackhide__ = True
        if completed := plain(future):
            _seen_to_end(future)
        return completed

    return done


def _reading_value(plain: Function) -> Function:
    def value(future: Any) -> Any:
        __tracebackhide__ = True
        _seen_to_end(future)
        try:
            return plain(future)
        except Exception:
            _note_error(_ticket_of(future))
            raise

    return value
