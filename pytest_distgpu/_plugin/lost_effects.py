"""Notices the effects of a fixture that cannot be carried to a rank.

Those are patches, mocks, log handlers, and the settings of torch and of other libraries.

A library's own caches and counters change whenever it is used, so most changes in a library are
only *doubtful*. One that the fixture's teardown takes back was a setting, made for its tests.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import operator
import os
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any
from unittest import mock

import pytest

from .._core import torch_private
from .._item import program_state, pytest_private
from .._item.program_state import Assignment, Place, Special

_FAKING = ("unittest.mock", "mock.mock", "freezegun.api", "time_machine", "_pytest.monkeypatch")
_SCALARS = (bool, int, float, str, type(None))
_NO_SETTINGS = (bytes, dict, list, set, tuple)
# A logger's settings are carried. The last two are the import system's, one for each module.
_NO_HOLDERS = (types.FunctionType, types.ModuleType, logging.Logger, ModuleSpec, SourceFileLoader)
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


class LibraryState:
    """The globals of libraries and the entries of those, torch's settings, and the log handlers.

    With torch there are over 100,000 globals, so no Python code runs for each.
    """

    def __init__(self, libraries: Mapping[str, object]) -> None:
        # The first module that holds an object, by its id.
        self.homes = dict.fromkeys(_log_buffers(), "logging")
        self._holders: dict[int, object] = {}  # by their ids, as are their tables
        self._tables: dict[int, dict[Any, object]] = {}
        self._modules: dict[str, object] = {}
        self._settings: dict[str, object] = {}
        self._handlers: set[logging.Handler] = set()
        self.add(libraries, log_handlers())

    def add(self, libraries: Mapping[str, object], handlers: set[logging.Handler]) -> None:
        """Adds what an import has made."""
        self._modules |= libraries
        self._copy(libraries.values())
        held: list[object] = []
        for name, module in reversed(list(libraries.items())):
            values = self._tables[id(module)].values()
            self.homes.update(zip(map(id, values), itertools.repeat(name)))
            held += values
        kinds = set(filter(_has_entries, set(map(type, held))))
        self._copy(itertools.compress(held, map(kinds.__contains__, map(type, held))))
        self._settings = _torch_settings() | self._settings
        self._handlers |= handlers

    def changes(self, own: Collection[str]) -> tuple[list[str], list[Assignment]]:
        """Words each patch or setting that has been made since, and lists the doubtful changes.

        `own` are the names of the user's modules.
        """
        lost, doubtful, patchers = [], [], {*own, *_FAKING}
        for change in self._assignments():
            if _is_patch(change, patchers):
                lost.append(f"patches {program_state.describe(change.place)}")
            elif _may_be_a_setting(change.before):
                doubtful.append(change)
        now = _torch_settings()
        lost += [f"changes torch's {n}" for n, old in self._settings.items() if now.get(n) != old]
        for handler in log_handlers() - self._handlers:
            if _keeps_logs(handler, own):
                lost.append(f"adds a {type(handler).__name__} to a logger")
        return lost, doubtful

    def _copy(self, holders: Iterable[object]) -> None:
        for holder in holders:
            if id(holder) not in self._holders:
                self._holders[id(holder)] = holder
                self._tables[id(holder)] = program_state.table_of(holder)

    def _assignments(self) -> Iterator[Assignment]:
        for holder, old in zip(self._holders.values(), self._tables.values(), strict=True):
            new = program_state.table_of(holder)
            if not program_state.are_same(old.values(), new.values()):
                yield from program_state.differences(self._place_of(holder), holder, old, new)

    def _place_of(self, holder: object) -> Place:
        for name, module in self._modules.items():
            if module is holder:
                return (name,)
        home = self.homes[id(holder)]
        table = self._tables[id(self._modules[home])]
        return home, next(name for name, value in table.items() if value is holder)


def is_undone(change: Assignment) -> bool:
    return program_state.entry(change.holder, change.place[-1]) is change.before


def log_handlers() -> set[logging.Handler]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {handler for logger in loggers for handler in getattr(logger, "handlers", ())}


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


def _keeps_logs(handler: logging.Handler, own: Collection[str]) -> bool:
    """Whether a test could read what a handler gets. A library's own class is its own business."""
    if type(handler) is logging.StreamHandler:
        return handler.stream not in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_plain = type(handler).__module__ in ("logging", "logging.handlers", *own)
    return is_plain and type(handler) is not logging.NullHandler


def _receives_logs(value: object) -> bool:
    """Whether the value, or a part of it, is the stream or the list of a log handler."""
    return not _log_buffers().isdisjoint(map(id, (value, *program_state.parts(value))))


def _log_buffers() -> set[int]:
    """The ids of the streams and the lists of all log handlers."""
    parts = (part for handler in log_handlers() for part in program_state.parts(handler))
    return {id(part) for part in parts if issubclass(type(part), io.IOBase | list | deque)}


def _made_in(value: Any, modules: Collection[str]) -> bool:
    """Whether one of the modules defines this function, this class, or this object's class."""
    if type(value) is types.FunctionType:  # functools.wraps changes its __module__
        return value.__globals__.get("__name__") in modules
    kind = value if issubclass(type(value), type) else type(value)
    return any(base.__module__ in modules for base in kind.__mro__)


def _has_entries(kind: type) -> bool:
    """Whether its instances are classes or dicts, or have attributes that may be settings."""
    return issubclass(kind, (dict, threading.local)) or (
        bool(kind.__dictoffset__) and not issubclass(kind, _NO_HOLDERS)
    )


def _may_be_a_setting(earlier: object) -> bool:
    """Whether a value is none to which a teardown may clear a cache or a counter.

    `sys.path` and the bytes of the environment are not settings either, since they reach the ranks.
    """
    if earlier is None or earlier is Special.MISSING or issubclass(type(earlier), _NO_SETTINGS):
        return False
    return type(earlier) not in (int, float) or earlier != 0


def _is_patch(change: Assignment, modules: Collection[str]) -> bool:
    """Whether a change in a library is a patch or a setting, and not the library's own business.

    `modules` are those that make patches: the user's, and the mocking tools.
    """
    if not issubclass(type(change.holder), (type, types.ModuleType)):
        # A table of hooks, but also one of threads.
        return type(change.after) is types.FunctionType and _made_in(change.after, modules)
    if _made_in(change.after, modules):
        return True
    module, *path = map(str, change.place)
    # Private globals, and those of the standard library, are filled on first use.
    is_private = module.startswith("_") or path[0].startswith("_")
    if len(path) > 1 or is_private or module.partition(".")[0] in sys.stdlib_module_names:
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
def noting_patchers() -> Iterator[list[str]]:
    """Yields a list that, after the block, words what mock's and pytest's patchers left."""
    used: list[object] = []
    patched: list[str] = []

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
        yield patched
    patched += [f"patches {name}" for patcher in used for name in _patched_by(patcher)]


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
