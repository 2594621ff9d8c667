"""Notices the effects of a fixture that cannot be carried to a rank.

Those are patches, mocks, log handlers, and the settings of torch and of other libraries.
"""

from __future__ import annotations

import contextlib
import io
import logging
import operator
import os
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any
from unittest import mock

import pytest

from .._core import torch_private
from .._item import program_state, pytest_private
from .._item.program_state import Assignment, StateCopy

_FAKING = ("unittest.mock", "mock.mock", "freezegun.api", "time_machine", "_pytest.monkeypatch")
_SCALARS = (bool, int, float, str, type(None))
# Each reads one of torch's global settings, which lie in C++.
_TORCH_SETTINGS: dict[str, Callable[[Any], object]] = {
    "default dtype": lambda torch: torch.get_default_dtype(),
    "default device": lambda torch: torch.get_default_device(),
    "grad mode": lambda torch: torch.is_grad_enabled(),
    "anomaly mode": lambda torch: torch.is_anomaly_enabled(),
    "autocast mode": lambda torch: [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")],
    "use of deterministic algorithms": lambda torch: torch.are_deterministic_algorithms_enabled(),
    "matmul precision": lambda torch: torch.get_float32_matmul_precision(),
    "cuDNN flags": operator.attrgetter(
        *(f"backends.cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic"))
    ),
    "use of TF32 in cuDNN": operator.attrgetter("backends.cudnn.allow_tf32"),
    "attention kernels": lambda torch: [
        getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")()
        for kernel in ("math", "flash", "mem_efficient")
    ],
    "dispatch or function modes": lambda torch: torch_private.count_modes(),
    "default process group": lambda torch: torch.distributed.is_initialized(),
}


@contextlib.contextmanager
def noting(libraries: Mapping[str, object], own: Collection[str]) -> Iterator[list[str]]:
    """Yields a list that, after the block, words each patch or setting that it left in force.

    `own` are the names of the user's modules.
    """
    lost: list[str] = []
    state, settings = StateCopy(libraries, _is_class_or_dict, depth=2), _torch_settings()
    with _noting_patchers() as patchers:
        yield lost
    lost += [f"patches {name}" for patcher in patchers for name in _patched_by(patcher)]
    for change in state.changes():
        if _is_patch(change, {*own, *_FAKING}):
            lost.append(f"patches {program_state.describe(change.place)}")
    now = _torch_settings()
    lost += [f"changes torch's {name}" for name in settings if now.get(name) != settings[name]]


def shown_by(value: object, may_be_recorder: bool) -> str | None:
    """Words the lost effect that a fixture's value shows, if it shows one."""
    if value is None:
        return "gives None, so it is there for an effect"
    if may_be_recorder and type(value) is list and not value:
        return "gives an empty list, so it is there to record something"
    if _receives_logs(value):
        return "gives what a log handler writes to"
    return None


def refuse_fakes(value: object) -> None:
    if not isinstance(value, type | types.FunctionType) and _made_in(value, _FAKING):
        raise pickle.PicklingError("a copy of a mock or a patcher would record and change nothing")


def _receives_logs(value: object) -> bool:
    """Whether the value, or a part of it, is the file, the stream or the list of a log handler."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    files = {
        handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)
    }
    held = {id(part) for handler in handlers for part in program_state.parts(handler)}
    for part in (value, *program_state.parts(value)):
        if isinstance(part, str | PurePath) and os.fspath(part) in files:
            return True
        if isinstance(part, io.IOBase | list | deque) and id(part) in held:
            return True
    return False


def _made_in(value: Any, modules: Collection[str]) -> bool:
    """Whether one of the modules defines this function, this class, or this object's class."""
    if type(value) is types.FunctionType:  # functools.wraps changes its __module__
        return value.__globals__.get("__name__") in modules
    kind = value if issubclass(type(value), type) else type(value)
    return any(base.__module__ in modules for base in kind.__mro__)


def _is_class_or_dict(value: object) -> bool:
    return issubclass(type(value), (type, dict))


def _is_patch(change: Assignment, modules: Collection[str]) -> bool:
    """Whether a change in a library is a patch or a setting, and not the library's own business.

    `modules` are those that make patches: the user's, and the mocking tools.
    """
    if issubclass(type(change.holder), dict):  # a table of hooks, but also one of threads
        return type(change.after) is types.FunctionType and _made_in(change.after, modules)
    if _made_in(change.after, modules):
        return True
    module, *path = map(str, change.place)
    # Private globals, and those of the standard library, are filled on first use.
    if len(path) > 1 or path[0][0] == "_" or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    before, after = change.before, change.after
    if type(before) is int and type(after) is int:
        return after < before  # one that grows may be a counter, as torch.compile's ids are
    return type(before) in _SCALARS and type(after) in _SCALARS and before != after


def _torch_settings() -> dict[str, object]:
    found = {}
    if torch := sys.modules.get("torch"):
        for name, read in _TORCH_SETTINGS.items():
            # Since 2.9, reading a TF32 flag raises once its newer twin has been set differently.
            # A build without torch.distributed lacks its functions.
            with contextlib.suppress(RuntimeError, AttributeError):
                found[name] = read(torch)
    return found


@contextlib.contextmanager
def _noting_patchers() -> Iterator[list[object]]:
    """Lists the patchers of unittest.mock and of pytest that are used, and not yet undone."""
    used: list[object] = []

    def noting(method: Callable[..., object], starts: bool) -> Callable[..., object]:
        def call(patcher: object, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            used[:] = [other for other in used if other is not patcher]
            if starts:
                used.append(patcher)
            return method(patcher, *args, **kwargs)

        return call

    methods = [
        (mock._patch, ["__enter__"], "__exit__"),
        (mock._patch_dict, ["_patch_dict"], "_unpatch_dict"),
        (pytest.MonkeyPatch, ["setattr", "delattr", "setitem", "delitem"], "undo"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        set_attribute = patch.setattr  # bound now, so that it is not noted
        for kind, starts, end in methods:
            for name in (*starts, end):
                set_attribute(kind, name, noting(getattr(kind, name), name != end))
        yield used


def _patched_by(patcher: Any) -> list[str]:
    """What a patcher has replaced, but for environment variables, which do reach the ranks."""
    if isinstance(patcher, mock._patch):
        return [repr(patcher.attribute)]
    attributes: list[str]
    if isinstance(patcher, mock._patch_dict):
        attributes, mappings = [], [patcher.in_dict]
    else:
        attributes, mappings = pytest_private.patched_by(patcher)
    others = [mapping for mapping in mappings if mapping is not os.environ]
    return [*map(repr, attributes), *(f"a {type(mapping).__name__}" for mapping in others)]
