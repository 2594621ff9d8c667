"""The `Work` of each NCCL call, and the order that a wait for it brings.

Unlike on a GPU, a wait blocks the host. It still orders only the current streams.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import streams
from ..streams import order

_Work: Any = dist.Work
_then = torch._C.Future.then
_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]
ANY_GROUP = "communication"  # a stream that follows all calls, for a wait whose call is unknown


class _Thread(threading.local):
    in_job = False  # the waits are for gloo calls of our own
    handle: Any = None  # kept alive on its way through C++, so that Python gets the same object


_thread = _Thread()
_calls: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
_open: dict[Call, None] = {}
_failed: dict[Call, None] = {}  # and not yet raised


class Call:
    """One NCCL call. `follows` is the event that a wait for it stands for."""

    def __init__(self, follows: Any, is_message: bool, is_barrier: bool) -> None:
        self.follows, self.is_message, self.is_barrier = follows, is_message, is_barrier
        self.gate: Any = torch._C.Future([])
        self._ended = threading.Event()
        self._error: Exception | None = None

    def open(self, outputs: list[torch.Tensor]) -> Any:
        """Returns the call's handle."""
        handle = _thread.handle = _from_future(_then(self.gate, lambda _: self._value(outputs)))
        _calls[handle], _open[self] = self, None
        return handle

    def run(self, *jobs: Callable[[], object] | None) -> None:
        __tracebackhide__ = True
        _thread.in_job = True
        try:
            with torch.inference_mode():
                for job in filter(None, jobs):
                    job()
        except Exception as error:
            self._error, _failed[self] = error, None
        finally:
            _thread.in_job = False
        self.gate.set_result(None)
        del _open[self]
        self._ended.set()

    def finish(self, timeout: timedelta | None = None) -> None:
        """Blocks until the call has ended, and raises its error."""
        __tracebackhide__ = True
        if not self._ended.is_set() and not timeout:
            # In `Work.wait`, which tells a rank's watcher that it waits for peers.
            outer, _thread.in_job = _thread.in_job, True
            try:
                _from_future(self.gate).wait()
            finally:
                _thread.in_job = outer
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"Watchdog caught collective operation timeout: {timeout}")
        if self._error:
            _failed.pop(self, None)
            raise self._error

    def _value(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._error:
            raise copy.copy(self._error)  # raising the error itself adds us to its traceback
        return outputs


class Batch(_Work):  # type: ignore[misc]
    """The one handle of several coalesced calls."""

    def __init__(self, handles: list[Any]) -> None:
        super().__init__()
        self._handles = handles

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        __tracebackhide__ = True
        for handle in self._handles:
            handle.wait(timeout)
        return True

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self._handles)

    def get_future(self) -> Any:
        return torch.futures.collect_all([handle.get_future() for handle in self._handles])


def synchronize(index: int | None = None) -> None:
    """The host waits for all streams. Those of other GPUs too, which can only hide a race."""
    __tracebackhide__ = True
    for call in [*_open, *_failed]:
        call.finish()
    order.synchronize()


def before_any_call() -> None:
    for stream in streams.all_current():
        order.wait(ANY_GROUP, order.record(stream))


def after_any_wait() -> None:
    """For a wait whose call we cannot tell: the current streams follow all calls so far."""
    __tracebackhide__ = True
    for call in list(_failed):
        call.finish()
    _follow(order.record(ANY_GROUP))


def _follow(event: Any) -> None:
    for stream in streams.all_current():
        order.wait(stream, event)


def waiting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`Work.wait`."""

    def wait(handle: Any, timeout: timedelta = timedelta(0)) -> Any:
        __tracebackhide__ = True
        if _thread.in_job:
            return plain(handle, timeout)
        if (call := _calls.get(handle)) is None:
            result = plain(handle, timeout)
            after_any_wait()
            return result
        if _thread.handle is handle:
            _thread.handle = None
        call.finish(timeout)
        _follow(call.follows)
        if call.is_barrier:
            order.synchronize()  # lenient: libraries count on a barrier to cover every stream
        return True

    return wait


def polling(plain: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """`Work.is_completed`. A host that has seen a call end is ordered after it."""

    def is_completed(handle: Any) -> bool:
        completed = plain(handle)
        if completed and (call := _calls.get(handle)):
            streams.host_waits(call.follows)
        return completed

    return is_completed


def getting_future(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`Work.get_future`. NCCL's futures are complete at once, so callbacks run in their order."""

    def get_future(handle: Any) -> Any:
        __tracebackhide__ = True
        if (call := _calls.get(handle)) and not call.is_message:
            call.finish()
        return plain(handle)

    return get_future


def waiting_for_future(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`Future.wait`."""

    def wait(future: Any) -> Any:
        __tracebackhide__ = True
        result = plain(future)
        after_any_wait()
        return result

    return wait
