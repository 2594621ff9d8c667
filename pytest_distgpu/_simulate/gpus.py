"""Which GPUs there are, and what each thread is doing with them.

A *place* is the index of a visible GPU, or `CPU`.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import numbers
import os
import threading
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from .._core import settings

CPU = -1
CPU_DEVICE = torch.device("cpu")
TOTAL_MEMORY = 80 << 30
CUDA_VERSION = "12.8"  # for a build that has none
NCCL_VERSION = (2, 28, 9)


class _Thread(threading.local):
    current = 0  # as `torch.cuda.set_device` left it
    asked: int | None = None  # the place that the call in progress named
    arguments: Any = None  # of the C++ function in progress
    last = CPU  # where the last operator ran


thread = _Thread()
_in_bad_fork = False


@dataclass(frozen=True)
class Properties:
    """What `torch.cuda.get_device_properties` says of a simulated GPU."""

    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    name: str = "Simulated GPU"
    gcnArchName: str = "Simulated GPU"
    major: int = 9
    minor: int = 0
    total_memory: int = TOTAL_MEMORY
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 227 << 10
    shared_memory_per_multiprocessor: int = 228 << 10
    L2_cache_size: int = 50 << 20
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def visible() -> tuple[int, ...]:
    """The machine's index of each GPU that CUDA_VISIBLE_DEVICES leaves visible."""
    return _visible(os.environ.get("CUDA_VISIBLE_DEVICES"), settings.simulated_gpus)


@functools.lru_cache
def _visible(variable: str | None, machine: int) -> tuple[int, ...]:
    found = []
    for entry in torch.cuda._parse_visible_devices():
        if not isinstance(entry, int) or entry >= machine:
            break
        found.append(entry)
    return tuple(found)


def count() -> int:
    return len(visible())


def initialize() -> None:
    if not count():
        raise RuntimeError("No CUDA GPUs are available")
    # Not for every fork: a rank may come from a process whose imports used the simulated GPUs.
    multiprocessing.util.register_after_fork(thread, functools.partial(_note_fork, os.getpid()))


def _note_fork(parent: int, _: object) -> None:
    global _in_bad_fork
    _in_bad_fork = os.getpid() != parent


def is_in_bad_fork() -> bool:
    """Whether `multiprocessing` forked this process from one that had used a GPU."""
    return _in_bad_fork


def properties(index: int) -> Properties:
    physical = visible()[index]
    return Properties(uuid.UUID(int=physical + 1), physical + 1)


def current() -> int:
    return thread.current


def existing(index: int) -> int:
    """`index`, if there is such a GPU."""
    __tracebackhide__ = True
    torch.cuda._lazy_init()
    if not 0 <= index < count():
        initialize()
        raise torch.AcceleratorError(
            "CUDA error: invalid device ordinal\n"
            f"GPU device may be out of range: cuda:{index} was asked for, and this process sees "
            f"{count()} simulated GPUs."
        )
    return index


def exchange(index: int) -> int:
    """Makes a GPU the current one, and returns the one that was. A negative index does nothing."""
    __tracebackhide__ = True
    if index < 0:
        return CPU
    before, thread.current = thread.current, existing(index)
    return before


def as_device(value: Any) -> torch.device:
    """Any spelling of a device. A CPU build of torch has no meaning for an integer."""
    if isinstance(value, torch.device):
        return value
    with torch._C.DisableTorchFunction():
        if isinstance(value, numbers.Integral):
            return torch.device("cuda", int(value))
        return torch.device(value)


def place_of(device: torch.device) -> int | None:
    """None for a device that is neither the CPU nor a GPU, such as "meta"."""
    __tracebackhide__ = True
    if device.type == "cuda":
        return existing(thread.current if device.index is None else device.index)
    return CPU if device.type == "cpu" else None


@functools.cache
def device_at(place: int) -> torch.device:
    return CPU_DEVICE if place == CPU else as_device(place)
