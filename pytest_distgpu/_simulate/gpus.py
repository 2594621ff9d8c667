"""Which GPUs there are, which of them this process sees, and when CUDA starts."""

from __future__ import annotations

import multiprocessing.util
import os
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from . import native, nvml

NCCL_VERSION = (2, 28, 9)
CYCLES_PER_MS = nvml.CLOCK_MHZ * 1000

machine_count = 0
total_memory = 80 << 30
chosen: set[int] = set()  # by `set_device`

_fixed: tuple[int, ...] | None = None  # the visible GPUs, once the driver has read the variable
_started = _parent_had_started = _in_bad_fork = False


@dataclass(frozen=True)
class Properties:
    """What `torch.cuda.get_device_properties` says of a simulated GPU."""

    uuid: uuid.UUID
    pci_bus_id: int
    total_memory: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    name: str = nvml.NAME
    gcnArchName: str = nvml.NAME
    major: int = nvml.CAPABILITY[0]
    minor: int = nvml.CAPABILITY[1]
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 227 << 10
    shared_memory_per_multiprocessor: int = 228 << 10
    L2_cache_size: int = 50 << 20
    clock_rate: int = CYCLES_PER_MS
    memory_clock_rate: int = nvml.MEMORY_CLOCK_MHZ * 1000
    memory_bus_width: int = 5120
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def install(count: int) -> None:
    set_machine_count(count)
    os.register_at_fork(after_in_child=_forget_start)
    multiprocessing.util.register_after_fork(Properties, _note_bad_fork)


def set_machine_count(count: int) -> None:
    """It is too late once the driver has counted them."""
    global machine_count
    if _fixed is None:
        machine_count = count
        native.set_gpus(count, False)


def _forget_start() -> None:
    """A rank may be a fork of a process whose imports used the GPUs. It starts CUDA anew."""
    global _fixed, _started, _parent_had_started
    _parent_had_started, _started, _fixed = _started, False, None
    native.set_gpus(machine_count, False)
    chosen.clear()
    cuda: Any = torch.cuda
    cuda._cached_device_count = None
    if cuda._initialized:
        cuda._initialized = False
        cuda._queued_calls.clear()
        cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()


def _note_bad_fork(_: object) -> None:
    global _in_bad_fork
    _in_bad_fork = _parent_had_started


def is_in_bad_fork() -> bool:
    """Whether `multiprocessing` forked this process from one that had used a GPU."""
    return _in_bad_fork


def visible() -> tuple[int, ...]:
    """The machine's index of each GPU that CUDA_VISIBLE_DEVICES leaves visible."""
    if _fixed is not None:
        return _fixed
    found = []
    entries: Any = torch.cuda._parse_visible_devices()
    if entries and isinstance(entries[0], str):
        entries = torch.cuda._transform_uuid_to_ordinals(entries, uuids())
    for entry in entries:
        if entry >= machine_count:
            break
        found.append(entry)
    native.set_gpus(len(found), False)
    return tuple(found)


def uuids() -> list[str]:
    return [nvml.name_by_uuid(gpu) for gpu in range(machine_count)]


def memory_used(gpu: int) -> int:
    """The bytes that this process holds on the GPU with that index on the machine."""
    return torch.cuda.memory_reserved(visible().index(gpu))


def list_processes(device: Any = None) -> str:
    """`torch.cuda.list_gpu_processes`. A process knows only of its own memory."""
    gpu = torch.cuda._get_nvml_device_index(device)
    if used := memory_used(gpu):
        return f"GPU:{gpu}\nprocess {os.getpid():>10} uses {used / 2**20:>12.3f} MB GPU memory"
    return f"GPU:{gpu}\nno processes are running"


def count() -> int:
    """The number of visible GPUs as NVML gives it, which does not start the driver."""
    return len(visible())


def count_by_driver() -> int:
    """The driver reads CUDA_VISIBLE_DEVICES once, at its first call."""
    global _fixed
    _fixed = visible()
    return len(_fixed)


def start() -> None:
    """`torch._C._cuda_init`."""
    global _started
    __tracebackhide__ = True
    if not count_by_driver():
        raise RuntimeError("No CUDA GPUs are available")
    _started = True
    native.set_gpus(count(), True)
    torch.cuda.default_generators = tuple(map(native.default_generator, range(count())))  # type: ignore[assignment]


@native.hook
def require_gpu(index: int) -> int:
    """Starts CUDA, and returns `index` if there is such a GPU."""
    __tracebackhide__ = True
    torch.cuda._lazy_init()
    if not 0 <= index < count():
        raise torch.AcceleratorError(
            "CUDA error: invalid device ordinal\n"
            f"GPU device may be out of range: cuda:{index} was asked for, and this process sees "
            f"{count()} simulated GPUs."
        )
    return index


@native.hook
def cuda_version() -> int:
    """As the CUDA runtime numbers it."""
    major, minor = (torch.version.cuda or nvml.CUDA_VERSION).split(".")[:2]
    return int(major) * 1000 + int(minor) * 10


def properties(index: int) -> Properties:
    physical = visible()[index]
    return Properties(nvml.uuid_of(physical), physical + 1, total_memory)


def exchange(index: int) -> int:
    """Makes a GPU the current one, and returns the one that was. A negative index does nothing."""
    __tracebackhide__ = True
    if index < 0:
        return -1
    before = native.get_gpu()
    native.set_gpu(require_gpu(index))
    return before


def choose(index: int) -> None:
    """`set_device`, which unlike a context manager says that the GPU is this process's own."""
    __tracebackhide__ = True
    exchange(index)
    chosen.add(index)


def as_device(value: Any) -> torch.device:
    """Any spelling of a device. None stands for the current GPU."""
    return torch.device("cuda" if value is None else value)
