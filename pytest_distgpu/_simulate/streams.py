"""`torch.cuda.Stream` and `torch.cuda.Event`, on top of torch's classes for any device.

torch's own derive from classes that call the driver, and that a CPU build lacks.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from . import gpus, native, order, unsupported

_CUDA = 1  # as c10::DeviceType numbers it


class Stream(torch.Stream):
    """`torch.cuda.Stream`."""

    def __new__(cls, device: Any = None, priority: int = 0, **known: Any) -> Stream:
        __tracebackhide__ = True
        if "stream_id" in known:
            return super().__new__(cls, **{"device_type": _CUDA, **known})
        wanted = gpus.as_device(device)
        if wanted.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {wanted}")
        return super().__new__(cls, wanted, priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @property
    def priority(self) -> int:
        return order.priority(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        order.wait_stream(_key(self), _key(stream))

    def record_event(self, event: Any = None) -> Any:
        if event is None:
            event = Event()
        event.record(self)
        return event

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event(torch.Event):
    """`torch.cuda.Event`. As in torch, it has a state of its own beside that of its base class."""

    ipc_handle = from_ipc_handle = unsupported.skipping("CUDA IPC, which shares an event")
    _is_timed: bool
    _recorded: order.RecordedEvent | None = None

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Event:
        self = super().__new__(cls, "cuda")
        self._is_timed = enable_timing
        return self

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        if self._recorded is None:
            return None
        return torch.device("cuda", order.id_and_gpu(self._recorded[0])[1])

    @property
    def cuda_event(self) -> int:
        return id(self) if self._recorded else 0

    def record(self, stream: Any = None) -> None:
        __tracebackhide__ = True
        if stream is None:
            stream = torch.cuda.current_stream()
        if self._recorded and self.device != stream.device:
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device "
                f"{stream.device}."
            )
        self._recorded = order.record_event(_key(stream))

    def wait(self, stream: Any = None) -> None:
        if self._recorded:
            waiting = order.current(native.get_gpu()) if stream is None else _key(stream)
            order.wait_event(waiting, self._recorded)

    def query(self) -> bool:
        __tracebackhide__ = True
        return not self._recorded or order.query_event(self._recorded)

    def synchronize(self) -> None:
        __tracebackhide__ = True
        if self._recorded:
            order.synchronize_event(self._recorded)

    def elapsed_time(self, other: Any) -> float:
        __tracebackhide__ = True
        if not (self._is_timed and other._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._recorded and other._recorded):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        self.query()
        other.query()
        return order.elapsed_time(self._recorded, other._recorded)

    def __repr__(self) -> str:
        return (
            f"<torch.cuda.Event {f'{self.cuda_event:#x}' if self._recorded else 'uninitialized'}>"
        )


def _key(stream: torch.Stream) -> int:
    return order.key(stream.device_index, stream.stream_id)


def current(gpu: int) -> tuple[int, int, int]:
    """A GPU's current stream, as torch's C++ gives it to Python."""
    __tracebackhide__ = True
    return native.get_stream(gpus.require_gpu(gpu)), gpu, _CUDA


def default(gpu: int) -> tuple[int, int, int]:
    __tracebackhide__ = True
    return 0, gpus.require_gpu(gpu), _CUDA


def make_current(stream_id: int, device_index: int, device_type: int) -> None:
    native.set_gpu(device_index)
    native.set_stream(device_index, stream_id)
