"""The work of each call on GPU tensors, which goes on beside the host until its result is needed.

Operators run at once, so the host blocks where a GPU's stream would. On the default stream it does
that in the wait for a call. On another, it does so only when that stream is given an operator, and
until then the other streams go on.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._check import regions
from ..._check.operators import Arguments
from ..._check.stream_order import HOST, Clock
from .. import native, order

_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]

_open: dict[Transfer, None] = {}
_failed: dict[Transfer, None] = {}  # and not yet raised
_holding_up: dict[Transfer, None] = {}  # a stream follows these, and the host has not blocked
_lock = threading.Lock()


class Transfer:
    """The work of one call, which has been given to `stream`. It is a `Carrier` of `handles.py`."""

    def __init__(self, on_host: Arguments, stream: int, end: Clock, lane: object) -> None:
        """`end` is the event that a wait stands for.

        Transfers of one `lane` need not wait for each other: they are a batch, or in one queue.
        """
        self.stream, self._end, self._lane = stream, end, lane
        self._op, self._gpu = on_host.operator.name, order.id_and_gpu(stream)[1]
        self._written, self._read = on_host.written_and_read()
        if self._op == "send":  # a message is copied when it is posted
            self._read = []
        self.gate: Any = torch._C.Future([])
        self._future: Any = None
        self._outputs: list[torch.Tensor] = []
        self._error: Exception | None = None

    def open(self, outputs: list[torch.Tensor]) -> Any:
        """Returns the handle of an async call. Its future orders the streams that C++ waits on."""
        self._future, self._outputs = torch._C.Future([torch.device("cuda", self._gpu)]), outputs
        return _from_future(self._future)

    def begin(self) -> None:
        """From now until `run` ends, others may have to wait for it."""
        _open[self] = None

    def run(self, *jobs: Callable[[], object] | None) -> None:
        __tracebackhide__ = True
        try:
            with torch.inference_mode():
                for job in filter(None, jobs):
                    job()
        except Exception as error:
            self._error, _failed[self] = error, None
        future, outputs, self._future, self._outputs = self._future, self._outputs, None, []
        self._written = self._read = []
        if future is not None:
            # The future records an event, and NCCL's stream may have been given more by now.
            order.wait(order.twin(self.stream), self._end)
            with _current(order.twin(self.stream)):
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

    def blocks_host(self) -> bool:
        """Whether a wait under the current stream would."""
        return self._op == "barrier" or not native.get_stream(self._gpu)

    def hold_up_stream(self) -> None:
        """Makes the current stream follow the call, and lets the host go on."""
        stream = order.current(self._gpu)
        order.wait(stream, self._end)
        with _lock:
            _holding_up.update(dict.fromkeys(_followed_by(stream)))
            native.set_holds_up(bool(_holding_up))

    def wait(self, timeout: timedelta | None = None) -> None:
        """As WorkNCCL::wait: with a limit, or for a barrier, the host waits too."""
        __tracebackhide__ = True
        if not timeout and not self.blocks_host():
            self.hold_up_stream()
            return
        self.finish(timeout)
        stream = order.current(self._gpu)
        order.wait(stream, self._end)
        finish_calls(stream)
        if self._op == "barrier":
            # NCCL's covers only the current stream. Lightning and torch's sharded tensors count on
            # more, as older versions of torch gave, and the time that it takes bears them out.
            for each in order.own_streams(self._gpu):
                if not _followed_by(each):
                    order.wait_stream(HOST, each)
        elif timeout:
            order.wait(HOST, self._end)

    def seen_to_end(self) -> None:
        __tracebackhide__ = True
        order.wait(HOST, self._end)
        finish_calls(HOST)

    def before_future(self) -> None:
        """NCCL's futures are complete at once, so callbacks run in their order."""
        __tracebackhide__ = True
        if self._op not in ("send", "recv"):
            self.finish()

    def is_followed_by(self, stream: int) -> bool:
        """Whether new work of `stream` comes after this, and so may use the memory that it uses."""
        if not self._written and not self._read:
            return False
        followed = order.last_tick_followed(stream, self.stream)
        return stream == self.stream or self._end[self.stream] <= followed

    def finish_those_before(self, reads: list[torch.Tensor]) -> None:
        """Blocks until the earlier calls that use this one's memory have ended."""
        __tracebackhide__ = True
        for earlier in _followed_by(self.stream):
            if earlier._lane is not self._lane and (
                _overlap(earlier._written, [*self._written, *reads])
                or _overlap(earlier._read, self._written)
            ):
                earlier.finish()


def _followed_by(stream: int) -> list[Transfer]:
    return [transfer for transfer in list(_open) if transfer.is_followed_by(stream)]


def _overlap(some: list[torch.Tensor], others: list[torch.Tensor]) -> bool:
    def region(tensor: torch.Tensor) -> regions.Region:
        covered = regions.region(0, tensor.shape, tensor.stride(), tensor.element_size())
        return covered._replace(start=tensor.data_ptr())

    return any(regions.overlap(region(one), region(other)) for one in some for other in others)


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
    return with_result([])


def with_result(tensors: list[torch.Tensor]) -> Any:
    future: Any = torch._C.Future([])
    future.set_result(tensors)
    return _from_future(future)


@native.hook
def catch_up(stream: int) -> None:
    """Before an operator runs on a stream: blocks until the calls that hold that up have ended."""
    __tracebackhide__ = True
    for transfer in list(_holding_up):
        if transfer.is_followed_by(stream):
            transfer.finish()
    with _lock:
        for transfer in [each for each in _holding_up if each not in _open]:
            del _holding_up[transfer]
        native.set_holds_up(bool(_holding_up))


def finish_calls(stream: int | None) -> None:
    """Ends the calls that a stream follows, or all. Raises the error of any call that failed."""
    __tracebackhide__ = True
    for transfer in list(_open) if stream is None else _followed_by(stream):
        transfer.finish()
    for transfer in list(_failed):
        transfer.finish()
