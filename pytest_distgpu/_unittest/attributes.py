"""What the unittest-style decorators set on a function or class. `functools.wraps` keeps it."""

from __future__ import annotations

from typing import Any

DISTRIBUTED = "_distgpu_distributed"
GPUS = "_distgpu_gpus"
NCCL = "_distgpu_nccl"
NO_ASAN = "_distgpu_no_asan"
ALL = (DISTRIBUTED, GPUS, NCCL, NO_ASAN)


def values(name: str, *owners: object) -> list[Any]:
    """The attribute's value on each of `owners` that has it."""
    return [getattr(owner, name) for owner in owners if hasattr(owner, name)]
