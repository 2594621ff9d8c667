"""The limits of GPU memory, and the calls for memory that torch makes past its allocator."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._check import call_sites
from . import gpus, native

_StorageBase: Any = torch._C.StorageBase
# The CUDA runtime's codes.
SUCCESS, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 712, 713

_fractions: dict[int, float] = {}


def configure(total: int) -> None:
    gpus.total_memory = total
    for gpu in range(gpus.machine_count):
        native.set_memory(gpu, total, _limit(gpu))


def _limit(gpu: int) -> int:
    return int(gpus.total_memory * fraction(gpu))


def fraction(gpu: int) -> float:
    return _fractions.get(gpu, 1.0)


def set_fraction(value: float, gpu: int) -> None:
    __tracebackhide__ = True
    _fractions[gpus.require_gpu(gpu)] = value
    native.set_memory(gpu, gpus.total_memory, _limit(gpu))


@native.hook
def out_of_memory(gpu: int, size: int) -> str:
    """The text of the error. Libraries look for its first words."""
    used = torch.cuda.memory_allocated(gpu)
    text = (
        f"CUDA out of memory. Tried to allocate {_size(size)}. GPU {gpu} has a total capacity of "
        f"{_size(gpus.total_memory)} of which {_size(max(gpus.total_memory - used, 0))} is free. "
    )
    if fraction(gpu) < 1:
        text += f"{_size(_limit(gpu))} allowed; "
    return (
        f"{text}{_size(used)} is allocated by PyTorch. The GPU is simulated: its memory is set by "
        "gpu_memory=, --distgpu-gpu-memory or the --gpu-memory of distgpu run."
    )


def _size(count: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"


@native.hook
def first_allocation(gpu: int) -> None:
    """Warns a rank that takes memory on the GPU of another rank of its node.

    A GPU is a rank's own if it has the number of its local rank, or was given to `set_device`.
    Where ranks have several GPUs each, only the first is known to be some other rank's.
    """
    __tracebackhide__ = True
    local_rank, size = os.environ.get("LOCAL_RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    if not (local_rank.isdecimal() and size.isdecimal()) or gpus.count() < int(size):
        return
    if gpu == int(local_rank) or gpu in gpus.chosen or (gpu and gpus.count() > int(size)):
        return
    frame = call_sites.find(sys._getframe(2))[0] or sys._getframe(2)
    warnings.warn_explicit(
        f"rank {os.environ.get('RANK', local_rank)} allocates on cuda:{gpu}, which is the GPU of "
        f"local rank {gpu}. On real GPUs each rank that does so takes hundreds of MiB there. Call "
        "torch.cuda.set_device(local_rank) first, and give torch.load() a map_location.",
        UserWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
    )


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """What this thread allocates meanwhile takes none of the GPU's memory."""
    before = native.set_counts_memory(False)
    try:
        yield
    finally:
        native.set_counts_memory(before)


def fused(kernels: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """The kernels of a higher-order operator that is one kernel on a GPU, as flex attention is.

    torch's own stand-in for it builds the whole matrix of scores, so only its results are counted.
    """
    key = torch._C.DispatchKey.CompositeExplicitAutograd

    def run(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with uncounted():
            results = kernels[key](*args, **kwargs)
        return tree_map_only(torch.Tensor, _counted, results)

    return {**kernels, key: run}


def _counted(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_cuda else tensor


def new_storage(kind: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """`UntypedStorage.__new__`, which asks CUDA's allocator by name."""
    __tracebackhide__ = True
    if device is None or torch.device(device).type != "cuda":
        given = {} if device is None else {"device": device}
        return _StorageBase.__new__(kind, *args, **kwargs, **given)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def resize_storage(storage: torch.UntypedStorage, size: int) -> Any:
    """`UntypedStorage.resize_`."""
    __tracebackhide__ = True
    if storage.device.type != "cuda":
        return _StorageBase.resize_(storage, size)
    if size != storage.nbytes():
        native.resize_storage(storage, size)
    return storage


def resize_storage_of(tensor: torch.Tensor, size: int) -> None:
    """`torch.ops.inductor.resize_storage_bytes_`, which compiled FSDP calls."""
    __tracebackhide__ = True
    resize_storage(tensor.untyped_storage(), size)


def register_host_memory(address: int, size: int, flags: int) -> int:
    """`cudaHostRegister`."""
    return SUCCESS if native.pin_range(address, size) else _ALREADY_REGISTERED


def unregister_host_memory(address: int) -> int:
    return SUCCESS if native.unpin_range(address) else _NOT_REGISTERED


def error_text(code: int) -> str:
    """`cudaGetErrorString`."""
    return {
        SUCCESS: "no error",
        _ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
        _NOT_REGISTERED: "pointer does not correspond to a registered memory region",
    }.get(code, "unrecognized error code")


def check_error(code: int) -> None:
    """`torch.cuda.check_error`."""
    if code != SUCCESS:
        raise RuntimeError(f"CUDA error: {error_text(code)} ({code})")
