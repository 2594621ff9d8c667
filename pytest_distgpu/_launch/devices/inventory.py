"""What this machine offers. Nothing here starts the CUDA driver, which would spoil a fork."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence

from ..._core import procfs, torch_private
from .choice import TORCH_BACKENDS, Gpu, Inventory

_ASAN_VARIABLES = ("PYTORCH_TEST_WITH_ASAN", "PYTORCH_TEST_WITH_DEV_DBG_ASAN")
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def asan() -> bool:
    values = {os.environ.get(name, "").strip().lower() for name in _ASAN_VARIABLES}
    return bool(values & {"1", "true", "yes", "on"}) or hasattr(procfs.libc, "__asan_init")


def take() -> Inventory:
    import torch

    gpus = _gpus(torch.cuda.device_count, *map(os.environ.get, (_CUDA, _HIP, _ROCR)))
    return Inventory(gpus, _backends(), asan())


def showing_only(tokens: Sequence[str]) -> dict[str, str]:
    """The variables under which a new process sees just these GPUs."""
    # On ROCm, HIP's own variable wins when it is set.
    return dict.fromkeys((_CUDA, _HIP) if _HIP in os.environ else (_CUDA,), ",".join(tokens))


def parse_visible(value: str, uuids: Sequence[str] | None) -> tuple[Gpu, ...]:
    """The GPUs that a CUDA_VISIBLE_DEVICES value names, given the machine's UUIDs if known.

    As in CUDA, the list ends at the first entry that names no GPU or is of another kind than
    the first, and a GPU that is named twice hides them all.
    """
    entries = [entry.strip() for entry in value.split(",")]
    kind = {"GPU-": _by_uuid, "MIG-": _by_mig_id}.get(entries[0][:4], _by_index)
    found: dict[str, Gpu] = {}
    for entry in entries:
        if (gpu := kind(entry, uuids)) is None:
            break
        if gpu.key in found:
            return ()
        found[gpu.key] = gpu
    return tuple(found.values())


def _by_index(entry: str, uuids: Sequence[str] | None) -> Gpu | None:
    number = re.match(r"[+-]?[0-9]+", entry)  # CUDA ignores what follows the digits
    if not number or (index := int(number[0])) < 0 or (uuids and index >= len(uuids)):
        return None
    return Gpu(str(index), uuids[index] if uuids else str(index))


def _by_uuid(entry: str, uuids: Sequence[str] | None) -> Gpu | None:
    matches = [uuid for uuid in uuids or [entry] if uuid.startswith(entry)]
    return Gpu(entry, matches[0]) if entry.startswith("GPU-") and len(matches) == 1 else None


def _by_mig_id(entry: str, uuids: Sequence[str] | None) -> Gpu | None:
    return Gpu(entry, entry) if entry.startswith("MIG-") else None


@functools.lru_cache(maxsize=16)
def _gpus(
    device_count: Callable[[], int], cuda: str | None, hip: str | None, rocr: str | None
) -> tuple[Gpu, ...]:
    import torch

    rocm = bool(torch.version.hip)
    value = hip if rocm and hip is not None else cuda
    torch_private.forget_gpu_count()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # under -W error, a broken NVML would fail CPU tests
        # For MIG ids torch asks the driver instead of NVML.
        through_driver = torch.version.cuda and (value or "").startswith("MIG-")
        count = _count_in_another_process() if through_driver else device_count()
        uuids = torch_private.gpu_uuids() if count and not rocm else None
    if rocm and rocr:  # HIP's indexes count within this list
        uuids = [entry.strip() for entry in rocr.split(",")]
    if value is None:
        value = ",".join(map(str, range(count)))
        if uuids and len(uuids) < count:
            uuids = None
    return parse_visible(value, uuids)[:count]


def _count_in_another_process() -> int:
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return int(done.stdout.split()[-1])


def _backends() -> frozenset[str]:
    import torch.distributed as dist

    if not dist.is_available():
        return frozenset()
    built = {name for name in TORCH_BACKENDS if getattr(dist, f"is_{name}_available", bool)()}
    registered = set(dist.Backend.backend_list) - {*TORCH_BACKENDS, "undefined", "fake"}
    return frozenset(built | registered)
