"""The `Work` of each call on GPU tensors, and the order that a wait for it brings.

Unlike on a GPU, a wait blocks the host. It still orders only the current stream.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._check.stream_order import HOST
from .. import native, order

_Work: Any = dist.Work
_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]


class _Thread(threading.local):
    handle: Any = None  # kept alive on its way through C++, so that Python gets the same object


_thread = _Thread()
_calls: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
_open: dict[Call, None] = {}
_failed: dict[Call, None] = {}  # and not yet raised


class Call:
    """One call, which has been given to `stream`."""

    def __init__(self, stream: int, is_message: bool, is_barrier: bool) -> None:
        self.stream, self.is_message, self.is_barrier = stream, is_message, is_barrier
        self.gpu = order.id_and_gpu(stream)[1]
        self.follows = order.record(stream)  # the event that a wait for it stands for
        self.gate: Any = torch._C.Future([])
        self._future: Any = None
        self._outputs: list[torch.Tensor] = []
        self._error: Exception | None = None
        _open[self] = None

    def open(self, outputs: list[torch.Tensor]) -> Any:
        """Returns the handle of an async call. Its future orders the streams that C++ waits on."""
        self._future, self._outputs = torch._C.Future([torch.device("cuda", self.gpu)]), outputs
        handle = _thread.handle = _from_future(self._future)
        _calls[handle] = self
        return handle

    def run(self, *jobs: Callable[[], object] | None) -> None:
        __tracebackhide__ = True
        try:
            with torch.inference_mode():
                for job in filter(None, jobs):
                    job()
        except Exception as error:
            self._error, _failed[self] = error, None
        future, outputs, self._future, self._outputs = self._future, self._outputs, None, []
        if future is not None:
            with _current(self.stream):
                future.set_result(outputs)
        del _open[self], future, outputs
        self.gate.set_result(None)

    def finish(self, timeout: timedelta | None = None) -> None:
        """Blocks until the call has ended, and raises its error."""
        __tracebackhide__ = True
        if timeout:
            ended = threading.Event()
            self.gate.add_done_callback(lambda _: ended.set())
            if not ended.wait(timeout.total_seconds()):
                raise dist.DistBackendError(
                    f"Watchdog caught collective operation timeout: {timeout}"
                )
        elif not self.gate.done():
            _from_future(self.gate).wait()  # `Work.wait` tells a rank's watcher that it waits
        if self._error:
            _failed.pop(self, None)
            raise self._error

    def wait(self, timeout: timedelta | None = None) -> None:
        """Ends the call, and makes the current stream follow it."""
        __tracebackhide__ = True
        self.finish(timeout)
        order.wait(order.current(self.gpu), self.follows)
        if self.is_barrier:  # lenient: libraries count on a barrier to cover every stream
            order.synchronize_gpu(self.gpu)


@contextlib.contextmanager
def _current(stream: int) -> Iterator[None]:
    stream_id, gpu = order.id_and_gpu(stream)
    before = native.get_stream(gpu)
    native.set_stream(gpu, stream_id)
    try:
        yield
    finally:
        native.set_stream(gpu, before)


@functools.cache
def finished() -> Any:
    """The handle of a call that there is nothing to wait for."""
    future: Any = torch._C.Future([])
    future.set_result([])
    return _from_future(future)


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


def finish_calls(stream: int | None) -> None:
    """Before the host waits for a stream, or for all: raises the error of a call that failed."""
    __tracebackhide__ = True
    for call in [*_open, *_failed] if stream is None else list(_failed):
        call.finish()


def waiting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`Work.wait`."""

    def wait(handle: Any, timeout: timedelta = timedelta(0)) -> Any:
        __tracebackhide__ = True
        if (call := _calls.get(handle)) is None:
            return plain(handle, timeout)
        if _thread.handle is handle:
            _thread.handle = None
        call.wait(timeout)
        return True

    return wait


def polling(plain: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """`Work.is_completed`. A host that has seen a call end is ordered after it."""

    def is_completed(handle: Any) -> bool:
        completed = plain(handle)
        if completed and (call := _calls.get(handle)):
            order.wait(HOST, call.follows)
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
