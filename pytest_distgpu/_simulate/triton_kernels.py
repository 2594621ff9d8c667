"""Runs Triton kernels in Triton's own interpreter, on the memory of simulated GPUs.

Kernels stay `JITFunction`s, which they would not with TRITON_INTERPRET=1, so Dynamo can trace them.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import gpus, graphs, native, order, unsupported
from .nccl import transfers


class Driver:
    """`triton.runtime.driver.active`, as far as programs ask it about the GPU."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def get_current_target(self) -> Any:
        gpu = torch.cuda.get_device_properties()
        target = importlib.import_module("triton.backends.compiler").GPUTarget
        return target("cuda", gpu.major * 10 + gpu.minor, gpu.warp_size)

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", self.get_current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return self.get_empty_cache_for_benchmark

    def get_empty_cache_for_benchmark(self, *args: Any, **kwargs: Any) -> Any:
        unsupported.skip("a test of GPU time: Triton's do_bench()")

    @staticmethod
    def _properties(device: int) -> dict[str, int]:
        gpu = gpus.properties(device)
        return {
            "multiprocessor_count": gpu.multi_processor_count,
            "max_num_regs": gpu.regs_per_multiprocessor,
            "max_shared_mem": gpu.shared_memory_per_block_optin,
            "warpSize": gpu.warp_size,
        }


def _interpreted(kernel: Any) -> Any:
    # Not on import: the interpreter needs NumPy, and Triton is often installed without it.
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(kernel.fn)


def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """`JITFunction.run`."""
    __tracebackhide__ = True
    if warmup:
        return
    for index, value in enumerate(args):
        if isinstance(value, torch.Tensor) and _is_pageable(value):
            raise ValueError(
                f"Pointer argument (at {index}) cannot be accessed from Triton (cpu tensor?)"
            )
    stream = order.current(native.get_gpu())
    if capture := graphs.capture_of(stream):
        args, kwargs = tree_map(graphs.held, (args, kwargs))
        capture.add(
            stream, functools.partial(launch, kernel, *args, grid=grid, warmup=False, **kwargs)
        )
        return
    transfers.catch_up(stream)
    # Nothing declares which tensors a kernel writes, so one counts as written if it changes.
    before = [(each, _bytes_of(each)) for each in tree_leaves((args, kwargs)) if _is_on_gpu(each)]
    args, kwargs = tree_map_only(_is_on_gpu, native.host_alias, (args, kwargs))
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        _interpreted(kernel).run(*args, grid=grid, warmup=False, **kwargs)
    for tensor, old in before:
        native.touch(tensor, not torch.equal(old, _bytes_of(tensor)), stream, kernel.fn.__name__)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        copy = native.host_alias(tensor).clone(memory_format=torch.contiguous_format)
        return copy.view(-1).view(torch.uint8)


def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """`JITFunction.__call__`, by which one kernel calls another."""
    __tracebackhide__ = True
    return _interpreted(kernel)(*args, **kwargs)


def _is_pageable(tensor: torch.Tensor) -> bool:
    """Whether getPointer() in triton/backends/nvidia/driver.py refuses a tensor."""
    return tensor.is_cpu and tensor.numel() > 0 and not tensor.is_pinned()


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def first_config(plain: Callable[[Any, Any], list[Any]]) -> Callable[[Any, Any], list[Any]]:
    """`Autotuner.prune_configs`. Time means nothing here, so the first that is left will do."""
    return lambda tuner, kwargs: list(plain(tuner, kwargs))[:1]
