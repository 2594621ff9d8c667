"""Watches what wide-scoped fixtures do to the pytest process, which is not where the test runs.

Changes to the user's own modules can be carried to the ranks. Patches, mocks and torch's global
settings cannot.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import logging
import operator
import os
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from unittest import mock

import pytest

from .._core import torch_private
from .._core.environment import RankReads, Read, file_of, is_library
from .._item import program_state, pytest_private
from .._item.fixture_rules import PROCESS_BOUND, package_of
from .._item.program_state import PLAIN_HOLDERS, Assignment, Place, Special, StateCopy
from .._item.pytest_private import Definition
from .._rank import context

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


@dataclass(frozen=True)
class Effects:
    """What the setup of one fixture did."""

    lost: str | None  # what it did that cannot reach a rank
    changed: list[tuple[types.ModuleType, Place]]
    holders: list[tuple[types.ModuleType, Place]]  # the user's globals that are its value
    has_teardown: bool
    rank_variable: str | None  # one of torchrun's that the user's code read, such as RANK


class EffectWatcher:
    """A plugin that has the `Effects` of each wide-scoped fixture that is set up."""

    def __init__(self) -> None:
        self.effects: dict[Definition, Effects] = {}

    # Innermost, so that the work of other plugins' hooks is not put down to the fixture.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: Definition, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        in_a_rank = context.current is not None
        if in_a_rank or fixturedef.scope == "function" or package_of(fixturedef) in PROCESS_BOUND:
            return (yield)
        own, libraries = _modules(sys.modules)
        own |= _conftests(request.config)
        names = {module.__name__ for module in own.values()}
        own_state = StateCopy(own, functools.partial(_is_own_state, names))
        library_state = StateCopy(libraries, _is_class_or_dict, depth=2)

        def watch_too(imported: Iterable[str]) -> None:
            more = _modules(imported)[0]
            own.update(more)
            names.update(module.__name__ for module in more.values())
            own_state.add(more)

        settings, finalizers = _torch_settings(), pytest_private.count_finalizers(fixturedef)
        with _after_imports(watch_too), _noting_reads() as reads, _noting_patchers() as patchers:
            value = yield
        changed = [(own[change.place[0]], change.place) for change in own_state.changes()]
        has_teardown = pytest_private.count_finalizers(fixturedef) > finalizers
        lost = [f"patches {name}" for patcher in patchers for name in _patched_by(patcher)]
        for change in library_state.changes():
            if _is_patch(change, {*names, *_FAKING}):
                lost.append(f"patches {program_state.describe(change.place)}")
        now = _torch_settings()
        lost += [f"changes torch's {name}" for name in settings if now.get(name) != settings[name]]
        if value is not getattr(request, "param", Special.MISSING):
            if value is None:
                lost.append("gives None, so it is there for an effect")
            elif has_teardown and not changed and type(value) is list and not value:
                lost.append("gives an empty list, so it is there to record something")
            elif _receives_logs(value):
                lost.append("gives what a log handler writes to")
        holders: list[tuple[types.ModuleType, Place]] = []
        if _is_own_state(names, value) and not isinstance(value, type):
            for file, module in own.items():
                holders += [(module, (file, n)) for n, v in vars(module).items() if v is value]
        variables = (r.variable for r in reads if r.tells_the_rank and not r.by_a_library)
        self.effects[fixturedef] = Effects(
            next(iter(lost), None), changed, holders, has_teardown, next(variables, None)
        )
        return value


def refuse_fakes(value: object) -> None:
    if not isinstance(value, type | types.FunctionType) and _made_in(value, _FAKING):
        raise pickle.PicklingError("a copy of a mock or a patcher would record and change nothing")


def _modules(names: Iterable[str]) -> tuple[dict[Any, types.ModuleType], dict[str, object]]:
    """Of the named modules, the user's own by their files, and all others by their names."""
    own: dict[Any, types.ModuleType] = {}
    libraries: dict[str, object] = {}
    for name in list(names):
        if os.path.isabs(file := file_of(name)) and not is_library(file):
            own[file] = sys.modules[name]
        elif not name.startswith(("pytest_distgpu", "_distgpu_private")):
            libraries[name] = sys.modules.get(name)
    return own, libraries


def _conftests(config: pytest.Config) -> dict[Any, types.ModuleType]:
    """The conftest modules by their files. Of those that share a name, sys.modules has the last."""
    return {
        plugin.__file__: plugin
        for name, plugin in config.pluginmanager.list_name_plugin()
        if name.endswith("conftest.py") and isinstance(plugin, types.ModuleType)
    }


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


def _is_own_state(modules: Collection[str], value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return value.__module__ in modules
    return issubclass(kind, PLAIN_HOLDERS) or kind.__module__ in modules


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
def _after_imports(notify: Callable[[Iterable[str]], None]) -> Iterator[None]:
    """Calls `notify` with the names of the new modules after each of this thread's imports.

    Imports that an import makes are a part of it. The statement and `import_module` both load a
    module through `_find_and_load` (Lib/importlib/_bootstrap.py, Python/import.c).
    """
    bootstrap = importlib.import_module("importlib._bootstrap")
    plain, thread, busy = bootstrap._find_and_load, threading.get_ident(), False

    def find_and_load(*args: object) -> object:
        __tracebackhide__ = True
        nonlocal busy
        if busy or threading.get_ident() != thread:
            return plain(*args)
        busy, before = True, set(sys.modules)
        try:
            return plain(*args)
        finally:
            notify(sys.modules.keys() - before)
            busy = False

    with mock.patch.object(bootstrap, "_find_and_load", find_and_load):
        yield


@contextlib.contextmanager
def _noting_reads() -> Iterator[list[Read]]:
    """Lists the reads of torchrun's variables."""
    reads: list[Read] = []
    watch = RankReads(reads.append).start()
    try:
        yield reads
    finally:
        watch.stop()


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
