"""Everything that the simulation replaces, in one table.

Beside these names, `apply()` turns on the two modes and registers the kernels of NCCL and autocast.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from .._check import buffers
from .._core import settings
from . import (
    autocast,
    generators,
    gpus,
    install,
    memory,
    modes,
    parallel,
    placement,
    requirements,
    storages,
    streams,
    tensors,
    unsupported,
)
from .nccl import groups, handles, routing
from .unsupported import skipping

_C10D = "torch.distributed.distributed_c10d"
_LEGACY_TYPES = (
    "Bool",
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "BFloat16",
    "Float",
    "Double",
)
_ABSENT = object()
_undo = contextlib.ExitStack()


@dataclass(frozen=True)
class _Around:
    """A replacement that is made from what it replaces."""

    make: Callable[[Any], Any]


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


_nothing = _returning(None)


def _table() -> dict[str, dict[str, Any]]:
    """The replacements, by owner and name. A name with + may be missing from a build."""
    major, minor, patch = gpus.NCCL_VERSION
    nccl = {"+ProcessGroupNCCL": groups.ProcessGroupNCCL}
    stream_types = {"Stream": streams.Stream, "Event": streams.Event}
    compiler = functools.partial(
        unsupported.compile_off_gpus, unsimulated=lambda: modes.switched(False)
    )
    return {
        # The driver, as torch.cuda and torch.accelerator call it. What is not simulated skips.
        "torch._C": {
            **{f"+{name}": skipping(user) for name, user in unsupported.driver_calls().items()},
            "+_cuda_init": gpus.initialize,
            "+_cuda_getDeviceCount": gpus.count,
            "+_cuda_getDevice": gpus.current,
            "+_cuda_setDevice": gpus.exchange,
            "+_cuda_getArchFlags": _returning("sm_90"),
            "+_cuda_canDeviceAccessPeer": lambda one, other: one != other,
            "+_cuda_getCurrentStream": lambda index: streams.numbers(streams.current(index)),
            "+_cuda_getDefaultStream": lambda index: streams.numbers(streams.default(index)),
            "+_cuda_getCurrentRawStream": lambda index: streams.current(index).stream_id,
            "+_cuda_setStream": lambda **known: streams.make_current(streams.Stream(**known)),
            "+_cuda_synchronize": handles.synchronize,
            "+_cuda_set_sync_debug_mode": streams.set_sync_debug_mode,
            "+_cuda_get_sync_debug_mode": lambda: streams.sync_debug_mode,
            "+_cuda_sleep": _nothing,
            "+_cuda_memoryStats": memory.statistics,
            "+_cuda_resetPeakMemoryStats": memory.reset_peak,
            "+_cuda_resetAccumulatedMemoryStats": memory.reset_totals,
            "+_cuda_emptyCache": _nothing,
            "+_cuda_ipc_collect": _nothing,
            "+_cuda_clearCublasWorkspaces": _nothing,
            "+_cuda_setMemoryFraction": _nothing,
            "+_cuda_getAllocatorBackend": _returning("native"),
            "+_cuda_CUDAAllocator_AllocatorState": object,
            "+_set_cached_tensors_enabled": _nothing,
            "+_cuda_jiterator_compile_and_launch_kernel": skipping("a custom CUDA kernel"),
            "+_nccl_version": _returning(major << 32 | minor << 16 | patch),
            "+_nccl_version_suffix": _returning(b""),
            "+_broadcast": parallel.broadcast,
            "+_broadcast_coalesced": parallel.broadcast_coalesced,
            "+_scatter": parallel.scatter,
            "+_gather": parallel.gather,
            "_get_accelerator": _returning(torch.device("cuda")),
            "_accelerator_getAccelerator": _returning(torch.device("cuda")),
            "_accelerator_getDeviceIndex": gpus.current,
            "_accelerator_setDeviceIndex": gpus.exchange,
            "_accelerator_exchangeDevice": gpus.exchange,
            "_accelerator_maybeExchangeDevice": gpus.exchange,
            "_accelerator_getStream": streams.current,
            "_accelerator_setStream": streams.make_current,
            "_accelerator_synchronizeDevice": handles.synchronize,
            "_accelerator_isAllocatorInitialized": _returning(True),
            "_accelerator_getDeviceStats": memory.statistics,
            "_accelerator_resetPeakStats": memory.reset_peak,
            "_accelerator_resetAccumulatedStats": memory.reset_totals,
            "_accelerator_getMemoryInfo": memory.free_and_total,
            "_accelerator_emptyCache": _nothing,
            "_accelerator_emptyHostCache": _nothing,
        },
        "torch.cuda": {
            **stream_types,
            **{f"{name}Tensor": tensors.legacy_type(f"{name}Tensor") for name in _LEGACY_TYPES},
            "device_count": gpus.count,
            "default_generators": generators.for_each_gpu(),
            "_device_count_nvml": gpus.count,
            "_raw_device_uuid_nvml": _nothing,
            "_initialized": False,
            "_is_in_bad_fork": gpus.is_in_bad_fork,
            "_exchange_device": gpus.exchange,
            # An object of its own: the compiler refuses to register one for two of torch's names.
            "_maybe_exchange_device": functools.partial(gpus.exchange),
            "+_get_device_properties": gpus.properties,
            "_cudart": unsupported.Runtime(
                cudaMemGetInfo=memory.free_and_total,
                cudaProfilerStart=_nothing,
                cudaProfilerStop=_nothing,
            ),
            "check_error": _nothing,
            "_get_pynvml_handler": skipping("NVML's readings, such as utilization"),
            "ExternalStream": skipping("a stream that another library made"),
            "_compile_kernel": skipping("a custom CUDA kernel"),
        },
        "torch.cuda.streams": stream_types,
        "torch.cuda.random": {"_lazy_call": lambda call, **kinds: gpus.count() and call()},
        "torch.cuda.nccl": {"is_available": _returning(False)},  # for tensors of one process
        "torch.cuda.nvtx": {"_nvtx": _Quiet()},
        "torch.cuda.graphs": {
            "_cuda_isCurrentStreamCapturing": _returning(False),
            "_graph_pool_handle": skipping("CUDA graphs"),
        },
        "torch.cuda.graphs.CUDAGraph": {"__new__": skipping("CUDA graphs")},
        "torch.accelerator.graphs.Graph": {"__new__": skipping("CUDA graphs")},
        "torch.cuda.memory.MemPool": {"__new__": skipping("CUDA memory pools")},
        "torch.backends.cuda": {"is_built": _returning(True)},
        "torch.backends.cudnn": {"is_acceptable": _returning(False)},
        "torch.version": {"cuda": torch.version.cuda or gpus.CUDA_VERSION},
        "torch": {
            **stream_types,
            "Generator": generators.Generator,
            "set_default_tensor_type": _Around(tensors.setting_default_type),
            "compile": _Around(compiler),
            "set_autocast_enabled": _Around(
                functools.partial(autocast.on_enabling, register=_register_autocast)
            ),
        },
        "torch.Tensor": {
            "device": tensors.attribute("device", gpus.device_at),
            "is_cuda": tensors.attribute("is_cuda", lambda place: place != gpus.CPU),
            "is_cpu": tensors.attribute("is_cpu", lambda place: place == gpus.CPU),
            "get_device": tensors.get_device,
            "to": tensors.to,
            "cuda": tensors.cuda,
            "cpu": tensors.cpu,
            "type": tensors.type_,
            "type_as": tensors.type_as,
            "numpy": tensors.numpy,
            "tolist": tensors.tolist,
            "is_pinned": tensors.is_pinned,
            "pin_memory": tensors.pin_memory,
            "record_stream": tensors.record_stream,
            "__dlpack__": _Around(unsupported.exporting),
            "_make_wrapper_subclass": staticmethod(tensors.make_wrapper_subclass),
        },
        "torch.UntypedStorage": {
            "__new__": staticmethod(storages.new),
            "device": property(storages.device),
            "resize_": storages.resize,
            "_share_cuda_": skipping("CUDA IPC, which shares a tensor between processes"),
        },
        "torch._subclasses.fake_tensor.FakeTensorMode": {"avoid_device_init": True},
        "torch._subclasses.fake_tensor": {"init_gpu_context": _nothing},
        "torch.autograd.profiler.profile": {"__init__": _Around(_profiling_the_cpu)},
        "torch.autograd.profiler.emit_nvtx": {"__enter__": lambda self: self, "__exit__": _nothing},
        # NCCL.
        "torch._C._distributed_c10d": {**nccl, "+_hash_tensors": _returning(0)},  # for a log line
        "torch._C._distributed_c10d._SymmetricMemory": dict.fromkeys(
            ("empty_strided_p2p", "get_mempool_allocator"), skipping("symmetric memory")
        ),
        "torch.distributed": nccl,
        _C10D: {**nccl, "_NCCL_AVAILABLE": True, "default_pg_nccl_timeout": timedelta(minutes=10)},
        "torch.distributed.ProcessGroup": {
            "_register_backend": _Around(groups.registering),
            "split_group": _Around(groups.splitting),
            "_start_coalescing": _Around(groups.start_coalescing),
            "_end_coalescing": _Around(groups.end_coalescing),
        },
        "torch.distributed.Work": {
            "wait": _Around(handles.waiting),
            "is_completed": _Around(handles.polling),
            "get_future": _Around(handles.getting_future),
        },
        "torch._C.Future": {
            "wait": _Around(handles.waiting_for_future),
            "then": _Around(modes.in_callbacks),
            "add_done_callback": _Around(modes.in_callbacks),
        },
        "torch.distributed.Reducer": {
            "__init__": _Around(placement.beside_parameters),
            "_rebuild_buckets": _Around(placement.beside_parameters),
        },
        # New threads and spawned processes.
        "threading.Thread": {
            "_set_native_id": _Around(functools.partial(modes.with_switch, on=True)),
            "_delete": _Around(functools.partial(modes.with_switch, on=False)),
        },
        "multiprocessing.spawn": {"get_preparation_data": _Around(_with_installer)},
        **(
            {"triton.runtime.jit.KernelInterface": {"__getitem__": skipping("Triton kernels")}}
            if importlib.util.find_spec("triton")
            else {}
        ),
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


def _with_installer(plain: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    class Installer:
        def __reduce__(self) -> Any:
            return install, (settings.simulated_gpus,)  # a spawned process unpickles this first

    return lambda name: {**plain(name), "simulated_gpus": Installer()}


def apply(count: int) -> None:
    _hide_real_gpus()
    settings.simulated_gpus = count
    _undo.callback(setattr, settings, "simulated_gpus", 0)
    try:
        _replace(_table())
    except BaseException:
        undo()
        raise
    _register("c10d", "CUDA", routing.kernels())
    torch.get_device_module.cache_clear()
    _undo.callback(torch.get_device_module.cache_clear)
    buffers.share_mode(True)
    _undo.callback(buffers.share_mode, False)
    modes.switch(True)
    _undo.callback(modes.switch, False)
    atexit.register(modes.switch, False)


def undo() -> None:
    _undo.close()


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


def _replace(table: dict[str, dict[str, Any]]) -> None:
    missing = []
    for path, replacements in table.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
            continue
        for name, value in replacements.items():
            if name[0] != "+" and not hasattr(owner, name):
                missing.append(f"{path}.{name}")
                continue
            name = name.lstrip("+")
            before = vars(owner).get(name, _ABSENT)
            made = value.make(getattr(owner, name)) if isinstance(value, _Around) else value
            setattr(owner, name, made)
            if before is _ABSENT:
                _undo.callback(delattr, owner, name)
            else:
                _undo.callback(setattr, owner, name, before)
    if missing:
        raise requirements.refusal(missing)


def _register(namespace: str, key: str, kernels: Iterable[Any]) -> None:
    library = torch.library.Library(namespace, "IMPL")
    _undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name, kernel in kernels:
            library.impl(name, kernel, key)


@functools.cache
def _register_autocast() -> None:
    _register("aten", "AutocastCUDA", autocast.kernels())
    _undo.callback(_register_autocast.cache_clear)
