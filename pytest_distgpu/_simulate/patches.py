"""The Python names that the simulation replaces, in one table, and the order of its start."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed

from .._check import handles, operands
from .._core.shapes import unknown_torch
from . import (
    compiler,
    cuda_errors,
    gpus,
    graphs,
    imports,
    legacy_types,
    memory,
    native,
    nvml,
    operators,
    order,
    parallel,
    races,
    rpc,
    streams,
    triton_interpreter,
    triton_kernels,
    unsupported,
)
from .kernels import attention
from .nccl import backend, groups, routing, transfers
from .unsupported import skipping

_Table = dict[str, dict[str, Any]]
_C: Any = torch._C
_libraries: list[torch.library.Library] = []  # whose kernels last as long as they do


@dataclass(frozen=True)
class _Around:
    """A replacement that is made from what it replaces."""

    make: Callable[[Any], Any]


def _returning(value: Any = None) -> Callable[..., Any]:
    """A new function each time, since Dynamo refuses one object under two of torch's names."""
    return lambda *args, **kwargs: value


def _driver() -> dict[str, Any]:
    """The functions of `torch._C` that call the driver. Those that are not simulated skip."""
    major, minor, patch = gpus.NCCL_VERSION
    does_nothing = (
        *("_cuda_ipc_collect", "_cuda_clearCublasWorkspaces"),
        *("_host_emptyCache", "_accelerator_emptyHostCache", "_set_cached_tensors_enabled"),
        *("_cuda_resetPeakHostMemoryStats", "_cuda_resetAccumulatedHostMemoryStats"),
        "_cuda_set_cudnn_benchmark_limit",
    )
    return {
        **unsupported.driver_calls(),
        **{name: _returning() for name in does_nothing},
        "_cuda_init": gpus.start,
        "_cuda_emptyCache": lambda: _C._accelerator_emptyCache(),
        "_cuda_getDeviceCount": gpus.count_by_driver,
        "_cuda_getDevice": lambda: native.get_gpu(),
        "_cuda_setDevice": gpus.choose,
        "_accelerator_setDeviceIndex": lambda index: gpus.choose(index),
        "_cuda_getArchFlags": _returning("sm_90"),
        "_cuda_getCompiledVersion": gpus.cuda_version,
        "_cuda_hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "_cuda_canDeviceAccessPeer": lambda one, other: one != other,
        "_cuda_getCurrentStream": streams.current,
        "_cuda_getDefaultStream": streams.default,
        "_cuda_getCurrentRawStream": lambda index: streams.current(index)[0],
        "_cuda_setStream": streams.make_current,
        "_cuda_synchronize": lambda: order.synchronize_gpu(native.get_gpu()),
        "_cuda_set_sync_debug_mode": order.set_sync_debug_mode,
        "_cuda_get_sync_debug_mode": lambda: order.sync_debug_mode,
        "_cuda_sleep": order.sleep,
        "_cuda_isCurrentStreamCapturing": lambda: graphs.is_current_stream_capturing(),
        "_cuda_memoryStats": lambda index: _C._accelerator_getDeviceStats(index),
        "_cuda_resetPeakMemoryStats": lambda index: _C._accelerator_resetPeakStats(index),
        "_cuda_resetAccumulatedMemoryStats": lambda index: _C._accelerator_resetAccumulatedStats(
            index
        ),
        "_cuda_setMemoryFraction": memory.set_fraction,
        "_cuda_getMemoryFraction": memory.fraction,
        "_cuda_getAllocatorBackend": _returning("native"),
        "_cuda_isHistoryEnabled": _returning(False),
        "_cuda_tunableop_is_enabled": _returning(False),
        "_cuda_get_cudnn_benchmark_limit": _returning(10),
        "_cuda_CUDAAllocator_AllocatorState": object,
        "_nccl_version": _returning(major << 32 | minor << 16 | patch),
        "_nccl_version_suffix": _returning(b""),
        "_is_flash_attention_available": _returning(True),
        "_can_use_flash_attention": attention.can_use(attention.FLASH),
        "_can_use_mem_efficient_attention": attention.can_use(attention.EFFICIENT),
        "_can_use_cudnn_attention": attention.can_use(attention.CUDNN),
        "_broadcast": parallel.broadcast,
        "_broadcast_coalesced": parallel.broadcast_coalesced,
        "_scatter": parallel.scatter,
        "_gather": parallel.gather,
        "_broadcast_out": parallel.broadcast_out,
        "_scatter_out": parallel.scatter_out,
        "_gather_out": parallel.gather_out,
    }


def _nvml() -> dict[str, Any]:
    """The names of `torch.cuda` that call NVML. pynvml need not be installed."""
    readings = SimpleNamespace(
        nvmlDeviceGetHandleByIndex=lambda gpu: gpu,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=gpus.memory_used(gpu)),
        nvmlDeviceGetUtilizationRates=_returning(SimpleNamespace(gpu=0, memory=0)),
        nvmlDeviceGetTemperature=_returning(nvml.CELSIUS),
        nvmlDeviceGetPowerUsage=_returning(nvml.WATTS * 1000),
        nvmlDeviceGetClockInfo=_returning(nvml.CLOCK_MHZ),
    )
    return {
        "+pynvml": readings,
        "_get_pynvml_handler": _returning(),
        "_device_count_nvml": gpus.count,
        "_raw_device_count_nvml": lambda: gpus.machine_count,
        "_raw_device_uuid_nvml": gpus.uuids,
        "list_gpu_processes": gpus.list_processes,
    }


def _table() -> _Table:
    """The replacements, by "module:owner" and name. A name with + may be missing from a build.

    A module that has not been imported yet gets its own when it is.
    """
    nccl = {"+ProcessGroupNCCL": backend.ProcessGroupNCCL}
    timeout = {"default_pg_nccl_timeout": backend.DEFAULT_TIMEOUT}
    no_recorder = skipping("NCCL's flight recorder")
    one_kernel = {"py_kernels": _Around(memory.fused)}
    stream_types = {"Stream": streams.Stream, "Event": streams.Event}
    return {
        "torch._C": {f"+{name}": value for name, value in _driver().items()},
        "torch.cuda": {
            **stream_types,
            **legacy_types.all_types(),
            "CUDAGraph": graphs.CUDAGraph,
            **_nvml(),
            "_initialized": False,
            "_cached_device_count": None,
            "_is_in_bad_fork": gpus.is_in_bad_fork,
            "_exchange_device": gpus.exchange,
            "_maybe_exchange_device": lambda index: gpus.exchange(index),
            "+_get_device_properties": gpus.properties,
            "_CudaDeviceProperties": gpus.Properties,
            "_cudart": unsupported.Runtime(
                cudaError=SimpleNamespace(success=memory.SUCCESS),
                cudaGetErrorString=memory.error_text,
                cudaMemGetInfo=_C._accelerator_getMemoryInfo,
                cudaHostRegister=memory.register_host_memory,
                cudaHostUnregister=memory.unregister_host_memory,
                cudaProfilerStart=_returning(memory.SUCCESS),
                cudaProfilerStop=_returning(memory.SUCCESS),
            ),
            "check_error": memory.check_error,
            "ExternalStream": skipping("a stream that another library made"),
            "_compile_kernel": skipping("a custom CUDA kernel"),
        },
        "torch.cuda.memory": {"list_gpu_processes": gpus.list_processes},
        "torch.cuda.streams": stream_types,
        "torch.cuda.nccl": {"is_available": _returning(False)},  # for tensors of one process
        "torch.cuda.nvtx": {"_nvtx": _Quiet()},
        "torch.cuda.graphs": {
            "CUDAGraph": graphs.CUDAGraph,
            "_cuda_isCurrentStreamCapturing": graphs.is_current_stream_capturing,
            "_graph_pool_handle": graphs.new_pool,
        },
        "torch.accelerator.graphs:Graph": {
            "__new__": lambda kind, *args, **kwargs: graphs.AcceleratorGraph(*args, **kwargs)
        },
        "torch.cuda.memory:MemPool": {"__new__": skipping("CUDA memory pools")},
        "torch.backends.cuda": {"is_built": _returning(True)},
        "torch.backends.cudnn": {"is_acceptable": _returning(False)},
        "torch.version": {"cuda": torch.version.cuda or nvml.CUDA_VERSION},
        "torch": {"set_default_tensor_type": _Around(legacy_types.setting_default)},
        "torch._tensor:Tensor": {
            "numpy": _Around(races.reading),
            "tolist": _Around(races.reading),
            "__dlpack__": _Around(unsupported.exporting),
        },
        "torch.storage:UntypedStorage": {
            "__new__": staticmethod(memory.new_storage),
            "resize_": memory.resize_storage,
            "_share_cuda_": skipping("CUDA IPC, which shares a tensor between processes"),
        },
        "torch.autograd.profiler:profile": {"__init__": _Around(_profiling_the_cpu)},
        "torch.autograd.profiler:emit_nvtx": {
            "__enter__": lambda self: self,
            "__exit__": _returning(),
        },
        "torch.utils.cpp_extension": {"_jit_compile": _Around(unsupported.building_extensions)},
        "torch._inductor.compile_fx": {
            "compile_fx": _Around(compiler.without_code_generation),
            "compile_fx_aot": _Around(compiler.only_for_the_cpu),
        },
        "torch._dynamo.utils": {"common_constant_types": _Around(compiler.with_gpu_properties)},
        "torch._dynamo.backends.cudagraphs": {
            "cudagraphs": _Around(compiler.without_code_generation)
        },
        "torch._higher_order_ops.flex_attention:flex_attention": one_kernel,
        "torch._higher_order_ops.flex_attention:flex_attention_backward": one_kernel,
        "triton.runtime.driver": {"_create_driver": triton_kernels.Driver},
        "triton.runtime.jit:JITFunction": {
            "run": triton_kernels.launch,
            "__call__": triton_kernels.call,
        },
        "triton.runtime.autotuner:Autotuner": {
            "prune_configs": _Around(triton_kernels.first_config),
            "_bench": _returning([0.0] * 3),
        },
        "torch.distributed.rpc.backend_registry": {
            "_tensorpipe_exchange_and_check_all_device_maps": _Around(rpc.exchanging_device_maps)
        },
        "torch.distributed.rpc.internal:_internal_rpc_pickler": {
            "_dispatch_table": _Around(rpc.with_gpu_tensors)
        },
        # NCCL.
        "torch._C._distributed_c10d": {
            **nccl,
            "+_DEFAULT_PG_NCCL_TIMEOUT": backend.DEFAULT_TIMEOUT,
            "+_hash_tensors": _returning(0),  # for a log line
            "+_dump_nccl_trace": no_recorder,
            "+_dump_nccl_trace_json": no_recorder,
            "+_reset_fr_recording_nccl": _returning(),
        },
        "torch._C._distributed_c10d:_SymmetricMemory": {
            name: skipping("symmetric memory")
            for name in ("empty_strided_p2p", "+get_mempool_allocator")
        },
        "torch.distributed": nccl,
        "torch.distributed.constants": timeout,
        "torch.distributed.distributed_c10d": {**nccl, **timeout, "_NCCL_AVAILABLE": True},
        "torch.distributed:ProcessGroup": {
            "_register_backend": _Around(groups.registering),
            "split_group": _Around(groups.splitting),
        },
    }


class _Quiet:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return _returning(0)


def _profiling_the_cpu(plain: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(plain)
    def initialize(profile: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_cuda", None)
        plain(profile, *args, **{**kwargs, "use_device": None, "use_cpu": True})

    return initialize


def apply(count: int) -> None:
    _hide_real_gpus()
    native.install()
    gpus.install(count)
    memory.configure(gpus.total_memory)
    order.before_host_waits += graphs.refuse_waiting, races.raise_unraised, transfers.finish_calls
    for path, replacements in _table().items():
        imports.after_import(
            path.partition(":")[0], functools.partial(_replace, path, replacements)
        )
    imports.after_import("triton.runtime.interpreter", triton_interpreter.correct)
    imports.after_import("triton.language.extra.libdevice", triton_interpreter.skip_libdevice)
    torch.serialization.register_package(0, races.saving, lambda storage, location: None)
    for operator in operators.RUN_WHOLE:
        native.run_whole(operator)
    _register_kernels()
    handles.install_for_simulated_gpus()
    torch.get_device_module.cache_clear()


def _hide_real_gpus() -> None:
    """CUDA reads this variable once, so no code of this process can reach a real GPU later."""
    if real_count := getattr(torch._C, "_cuda_getDeviceCount", None):
        before = dict(os.environ)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no driver
            real_count()
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update(before)


def _replace(path: str, replacements: dict[str, Any]) -> None:
    module, _, inside = path.partition(":")
    owner = getattr(sys.modules[module], inside, None) if inside else sys.modules[module]
    required = [name for name in replacements if not name.startswith("+")]
    if missing := [f"{path}.{name}" for name in required if not hasattr(owner, name)]:
        raise unknown_torch("--distgpu-simulate-gpus", missing, "or use torch 2.11 to 2.14")
    for name, value in replacements.items():
        made = value.make(getattr(owner, name)) if isinstance(value, _Around) else value
        setattr(owner, name.lstrip("+"), made)


def _register_kernels() -> None:
    c10d, aten, inductor = (
        torch.library.Library(name, "IMPL") for name in ("c10d", "aten", "inductor")
    )
    _libraries.extend((c10d, aten, inductor))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name, kernel in routing.kernels():
            c10d.impl(name, kernel, "CUDA")
        c10d.impl("allreduce_", routing.all_reduce_sparse, "SparseCUDA")
        aten.impl(operands.SET_DATA, races.setting_data, "AutogradCUDA")
        inductor.impl("resize_storage_bytes_", memory.resize_storage_of, "CUDA")
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            for overload in ("input", "data"):
                operator = getattr(getattr(torch.ops.aten, name), overload)
                aten.impl(operator, cuda_errors.recurrent_layer(operator), "AutogradCUDA")
