"""Streams and events. Work runs at once, and they only record the order that a GPU would keep."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._check import races
from .._core.clock import clock
from . import gpus, unsupported

_CUDA = 1  # as c10::DeviceType numbers it
_numbers = itertools.count(1)
_DEBUG_MODES = ("default", "warn", "error")


class _Order(races.Order[Any]):
    """Counts *epochs*: no event can tell two accesses of one stream apart within one."""

    epoch = 0

    def record(self, stream: races.Stream) -> races.Event:
        self.epoch += 1
        return super().record(stream)

    def synchronize(self) -> None:
        self.epoch += 1
        super().synchronize()


order = _Order()
differentiated: set[str] = set()  # the streams that have run a forward pass
sync_debug_mode = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}


_thread = _Thread()
_defaults: dict[int, Stream] = {}


class Stream(torch._C.Stream):
    """`torch.cuda.Stream`, and `torch.Stream` on a GPU."""

    name: str  # also its name in `order`
    priority: int
    _outer: list[Any]

    def __new__(cls, device: Any = None, priority: int = 0, **known: Any) -> Any:
        wanted = gpus.as_device("cuda" if device is None else device)
        if wanted.type != "cuda" or known.get("device_type", _CUDA) != _CUDA:
            return torch._C.Stream(**known) if known else torch._C.Stream(wanted)
        if not known:
            known = {"stream_id": next(_numbers), "device_index": gpus.place_of(wanted)}
        self = super().__new__(cls, **{**known, "device_type": _CUDA})
        kind = f"stream {self.stream_id}" if self.stream_id else "the default stream"
        self.name, self.priority, self._outer = f"{kind} of cuda:{self.device_index}", priority, []
        return self

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        order.wait(self.name, order.record(stream.name))

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        host_waits(order.record(self.name))
        return True

    def synchronize(self) -> None:
        __tracebackhide__ = True
        report_sync()
        self.query()

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Stream:
        self._outer.append((current(self.device_index), current(gpus.thread.current)))
        make_current(self)
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._outer.pop():
            make_current(stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.stream_id:#x}>"


class Event:
    """`torch.cuda.Event` and `torch.Event`."""

    ipc_handle = from_ipc_handle = unsupported.skipping("CUDA IPC, which shares an event")

    def __init__(self, *flags: Any, enable_timing: bool = False, **others: Any) -> None:
        self.device: torch.device | None = None
        self._timed = enable_timing or any(flag is True for flag in flags[:1])  # or a device
        self._follows: races.Event = {}
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current(gpus.thread.current)
        if self.device not in (None, stream.device):
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device "
                f"{stream.device}."
            )
        self.device, self._follows, self._time = stream.device, order.record(stream.name), clock()

    def wait(self, stream: Stream | None = None) -> None:
        order.wait((stream or current(gpus.thread.current)).name, self._follows)

    def query(self) -> bool:
        host_waits(self._follows)
        return True

    def synchronize(self) -> None:
        self.query()

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


def default(index: int) -> Stream:
    if index not in _defaults:
        _defaults[index] = Stream(stream_id=0, device_index=gpus.existing(index))
    return _defaults[index]


def current(index: int) -> Stream:
    return _thread.current.get(index) or _defaults.get(index) or default(index)


def all_current() -> list[str]:
    """The name of this thread's current stream on each GPU that has been used."""
    return [current(index).name for index in {*_defaults, *_thread.current}]


def make_current(stream: Stream) -> None:
    gpus.thread.current = stream.device_index
    _thread.current[stream.device_index] = stream


def numbers(stream: Stream) -> tuple[int, int, int]:
    """A stream as torch's C++ gives it to Python."""
    return stream.stream_id, stream.device_index, _CUDA


def host_waits(event: races.Event) -> None:
    order.wait(races.HOST, event)


def set_sync_debug_mode(mode: int) -> None:
    global sync_debug_mode
    if mode not in range(len(_DEBUG_MODES)):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    sync_debug_mode = mode


def report_sync() -> None:
    """Does what `torch.cuda.set_sync_debug_mode` asked for."""
    __tracebackhide__ = True
    message = "called a synchronizing CUDA operation"
    if _DEBUG_MODES[sync_debug_mode] == "error":
        raise RuntimeError(message)
    if _DEBUG_MODES[sync_debug_mode] == "warn":
        warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    """Orders a backward pass against every stream that has run a forward pass.

    On a GPU, autograd runs each step on the stream of its forward, and orders the streams itself.
    Here all steps run on the caller's streams.
    """
    own = all_current()
    pairs = [pair for pair in itertools.product(own, list(differentiated)) if pair[0] != pair[1]]
    for mine, other in pairs:
        order.wait(mine, order.record(other))
    yield
    for mine, other in pairs:
        order.wait(other, order.record(mine))
