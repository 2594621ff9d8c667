"""What the unittest-style decorators and class attributes ask for, with or without pytest."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import unittest
from typing import Any

from .._core import settings as _settings
from .._core.errors import BadInput
from .._core.settings import Settings
from .._launch.devices.choice import Needs

# Attributes of a decorated function or class. functools.wraps carries them outwards.
DISTRIBUTED = "_distgpu_distributed"
GPUS = "_distgpu_gpus"
NCCL = "_distgpu_nccl"
NO_ASAN = "_distgpu_no_asan"
CACHED_PROPERTY = functools.cached_property


def _values(name: str, *owners: object) -> list[Any]:
    return [getattr(owner, name) for owner in owners if hasattr(owner, name)]


def is_distributed(cls: type | None, function: object) -> bool:
    return bool(_values(DISTRIBUTED, cls, function))


def added(needs: Needs, cls: type | None, function: object) -> Needs:
    gpus = max(_values(GPUS, cls, function), default=None)
    if gpus and needs.backend != "gloo":
        gpus = max(gpus, needs.world_size or 0)  # it is a lower bound, and NCCL needs one each
    return dataclasses.replace(
        needs,
        gpus=gpus,
        required_backends=("nccl",) * bool(_values(NCCL, cls, function)),
        skip_if_asan=bool(_values(NO_ASAN, cls, function)),
    )


def sizes(cls: type, method: str, settings: Settings) -> list[int]:
    what = f"{cls.__name__}.world_size"
    value = inspect.getattr_static(cls, "world_size")
    if isinstance(value, property | CACHED_PROPERTY):
        try:
            instance: Any = cls(method) if issubclass(cls, unittest.TestCase) else cls()
            value = instance.world_size
        except Exception as error:
            raise BadInput(f"{what} raised {error!r}: it must work before setUp") from error
    return _settings.world_sizes(what, value, settings)
