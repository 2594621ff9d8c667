"""Watches what wide-scoped fixtures do to the pytest process, which is not where the test runs.

Changes to the user's own modules can be carried to the ranks. `lost_effects.py` has what cannot.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest

from .._core.environment import RankReads, Read, file_of, is_library
from .._item import pytest_private
from .._item.fixture_rules import PROCESS_BOUND, package_of
from .._item.program_state import PLAIN_HOLDERS, Place, Special, StateCopy
from .._item.pytest_private import Definition
from .._rank import context
from . import global_tensors, lost_effects

# A place in one of the user's modules, whose root is the module's file.
Global = tuple[types.ModuleType, Place]


@dataclass(frozen=True)
class Effects:
    """What the setup of one fixture did."""

    lost: str | None  # what it did that cannot reach a rank
    changed: list[Global]
    holders: list[Global]  # the user's globals that are its value
    with_tensors: list[Global]  # those that hold any tensor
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
        modules, libraries = _modules(sys.modules)
        own = _OwnModules(modules | _conftests(request.config))
        finalizers = pytest_private.count_finalizers(fixturedef)
        with (
            _after_imports(lambda names: own.add(_modules(names)[0])),
            _noting_reads() as reads,
            lost_effects.noting(libraries, own.names) as lost,
        ):
            value = yield
        changed = own.changed()
        has_teardown = pytest_private.count_finalizers(fixturedef) > finalizers
        first_lost = next(iter(lost), None)
        if not first_lost and value is not getattr(request, "param", Special.MISSING):
            first_lost = lost_effects.shown_by(value, has_teardown and not changed)
        variables = (r.variable for r in reads if r.tells_the_rank and not r.by_a_library)
        self.effects[fixturedef] = Effects(
            lost=first_lost,
            changed=changed,
            holders=own.holders_of(value),
            with_tensors=own.with_tensors(),
            has_teardown=has_teardown,
            rank_variable=next(variables, None),
        )
        return value


class _OwnModules:
    """The user's modules by their files, with what each held when it was added."""

    def __init__(self, modules: dict[Any, types.ModuleType]) -> None:
        self.names: set[str] = set()
        self._modules: dict[Any, types.ModuleType] = {}
        self._state = StateCopy({}, self._is_own_state)
        self._versions: dict[Place, list[int]] = {}
        self.add(modules)

    def add(self, modules: dict[Any, types.ModuleType]) -> None:
        self.names.update(module.__name__ for module in modules.values())
        self._modules |= modules
        self._state.add(modules)
        self._versions |= global_tensors.versions(modules)

    def changed(self) -> list[Global]:
        """The places that have another value now, or whose tensors have been written to."""
        places = [change.place for change in self._state.changes()]
        for place, versions in global_tensors.versions(self._modules).items():
            if self._versions.get(place, versions) != versions:
                places.append(place)
        return self._with_modules(places)

    def with_tensors(self) -> list[Global]:
        return self._with_modules(global_tensors.versions(self._modules))

    def holders_of(self, value: object) -> list[Global]:
        """The globals that are `value`, if it is a container or an object of the user's classes."""
        if not self._is_own_state(value) or isinstance(value, type):
            return []
        return [
            (module, (file, name))
            for file, module in self._modules.items()
            for name, held in vars(module).items()
            if held is value
        ]

    def _with_modules(self, places: Iterable[Place]) -> list[Global]:
        return [(self._modules[place[0]], place) for place in places]

    def _is_own_state(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type):
            return value.__module__ in self.names
        return issubclass(kind, PLAIN_HOLDERS) or kind.__module__ in self.names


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
