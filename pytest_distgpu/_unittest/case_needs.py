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
from .attributes import GPUS, NCCL, NO_ASAN, values

CACHED_PROPERTY = functools.cached_property


def added(needs: Needs, cls: type | None, function: object) -> Needs:
    """`needs`, with what the decorators of a test and its class ask for."""
    gpus = max(values(GPUS, cls, function), default=None)
    if gpus and needs.backend != "gloo":
        gpus = max(gpus, needs.world_size or 0)  # it is a lower bound, and NCCL needs one each
    return dataclasses.replace(
        needs,
        gpus=gpus,
        required_backends=("nccl",) if values(NCCL, cls, function) else (),
        skip_if_asan=bool(values(NO_ASAN, cls, function)),
    )


def sizes(cls: type, method: str, settings: Settings) -> list[int]:
    """The world sizes that a class's `world_size` attribute or property gives."""
    what = f"{cls.__name__}.world_size"
    value = inspect.getattr_static(cls, "world_size")
    if isinstance(value, property | CACHED_PROPERTY):
        try:
            instance: Any = cls(method) if issubclass(cls, unittest.TestCase) else cls()
            value = instance.world_size
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.skip() raises no Exception
            raise BadInput(f"{what} raised {error!r}: it must work before setUp") from error
    return _settings.world_sizes(what, value, settings)
