"""What this machine offers. The GPU driver is started only in a child, so that forks stay safe."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from ..._core import procfs, simulation
from ..._core.debug import log
from . import hardware, probe
from .choice import TORCH_BACKENDS, Gpu, Inventory

_ASAN_VARIABLES = ("PYTORCH_TEST_WITH_ASAN", "PYTORCH_TEST_WITH_DEV_DBG_ASAN")
_HAS_ASAN = hasattr(procfs.libc, "__asan_init")  # it must be loaded before any other library
_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
_VARIABLES = (_CUDA, _HIP, "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")  # also WSL's and Jetson's
_PROBE_LIMIT = 120.0  # seconds


def asan() -> bool:
    values = {os.environ.get(name, "").strip().lower() for name in _ASAN_VARIABLES}
    return bool(values & {"1", "true", "yes", "on"}) or _HAS_ASAN


def take() -> Inventory:
    """This machine's GPUs and backends. The first call on a machine with GPUs takes seconds."""
    import torch

    if simulation.current and hardware.current.uses_driver:  # `run()` in a child
        from .simulated import SimulatedHardware

        SimulatedHardware(simulation.current.gpus).install()
    if offered := hardware.current.inventory():
        return offered
    gpus: tuple[Gpu, ...]
    if not _may_have_driver() or _visible() in ([""], ["-1"]):
        gpus, problem = (), ""
    elif not (torch.version.cuda or torch.version.hip):
        gpus, problem = (), f"torch {torch.__version__} was built without CUDA"
    else:
        gpus, problem = _ask_driver(tuple(map(os.environ.get, _VARIABLES)))
    return Inventory(gpus, backends(), asan(), problem)


def showing_only(tokens: Sequence[str]) -> dict[str, str]:
    """The variables under which a new process sees just these GPUs."""
    return dict.fromkeys((_CUDA, _HIP) if _is_rocm() else (_CUDA,), ",".join(tokens))


def _may_have_driver() -> bool:
    return os.name != "posix" or any(map(os.path.exists, _DRIVER_FILES))


def _is_rocm() -> bool:
    import torch

    return bool(torch.version.hip)


def _visible() -> list[str] | None:
    """The entries of the variable that narrows the GPUs, if one does. On ROCm, HIP's wins."""
    name = _HIP if _is_rocm() and _HIP in os.environ else _CUDA
    return [entry.strip() for entry in os.environ[name].split(",")] if name in os.environ else None


@functools.lru_cache(maxsize=16)
def _ask_driver(variables: tuple[str | None, ...]) -> tuple[tuple[Gpu, ...], str]:
    """The GPUs that torch can use, or why there are none. `variables` is the cache's key."""
    command = [sys.executable, probe.__file__, json.dumps(list(map(str, sys.path)))]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_LIMIT
        )
    except subprocess.TimeoutExpired:
        return (), f"starting CUDA took more than {_PROBE_LIMIT:g} s"
    log.debug("the GPU probe gave %s", done)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return (), f"starting CUDA ended its process with code {done.returncode}: {said}"
    answer = json.loads(next(s for s in done.stdout.splitlines()[::-1] if s.startswith(b"{")))
    if "error" in answer:
        return (), f"torch cannot start CUDA: {answer['error']}"
    return name_gpus(answer["uuids"]), ""


def name_gpus(uuids: Sequence[str]) -> tuple[Gpu, ...]:
    """Pairs the GPUs that a process sees, in order, with the entries that made them visible."""
    tokens = (_visible() or list(map(str, range(len(uuids)))))[: len(uuids)]
    # An old torch has no UUIDs, and the MIG instances of one GPU may share theirs.
    distinct = all(uuids) and len(set(uuids)) == len(uuids)
    return tuple(
        Gpu(token, f"GPU-{uuid}" if distinct and not token.startswith("MIG-") else token)
        for token, uuid in zip(tokens, uuids, strict=False)
    )


def backends() -> frozenset[str]:
    import torch.distributed as dist

    if not dist.is_available():
        return frozenset()
    built = {name for name in TORCH_BACKENDS if getattr(dist, f"is_{name}_available", bool)()}
    registered = set(dist.Backend.backend_list) - {*TORCH_BACKENDS, "undefined", "fake"}
    return frozenset(built | registered)
