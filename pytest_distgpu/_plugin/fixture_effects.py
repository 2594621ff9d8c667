"""Watches what wide-scoped fixtures do to the pytest process, which is not where the test runs.

Changes to the user's own modules (`own_state.py`) and to some settings (`process_settings.py`) can
be carried to the ranks. `lost_effects.py` has what cannot.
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
from .._item import process_settings, pytest_private
from .._item.fixture_rules import PROCESS_BOUND, is_marked, package_of
from .._item.program_state import Assignment, Special, describe
from .._item.pytest_private import Definition
from .._item.received_fixtures import ways_out
from .._rank import context
from . import lost_effects
from .lost_effects import LibraryState
from .own_state import Changes, OwnState


@dataclass
class Effects:
    """What the setup of one fixture did."""

    lost: str | None  # what it did that cannot reach a rank
    own: Changes
    settings: set[process_settings.Name]  # those that it changed
    has_teardown: bool
    rank_variable: str | None  # one of torchrun's that the user's code read, such as RANK
    relied_on: bool = False  # a distributed test has used it unmarked


class EffectWatcher:
    """A plugin that has the `Effects` of each wide-scoped fixture that is set up.

    It is made before any test runs, when the user's modules are as a rank will find them.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.effects: dict[Definition, Effects] = {}
        self._in_ranks = OwnState(_modules(sys.modules)[0] | _conftests(config))

    # Innermost, so that the work of other plugins' hooks is not put down to the fixture.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: Definition, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        is_placed = is_marked(fixturedef) or package_of(fixturedef) in PROCESS_BOUND
        if context.current or fixturedef.scope == "function" or is_placed:
            return (yield)
        watch = _Watch(_conftests(request.config), self._in_ranks)
        teardown = contextlib.ExitStack()
        request.addfinalizer(teardown.close)  # it runs after the fixture's own teardown
        finalizers = pytest_private.count_finalizers(fixturedef)
        reads: list[Read] = []
        with (
            _around_imports(watch.importing),
            RankReads(reads.append),
            lost_effects.noting_patchers() as patched,
        ):
            value = yield
        watch.note_settings()
        own = watch.own.changes(value, self._in_ranks)
        has_teardown = pytest_private.count_finalizers(fixturedef) > finalizers
        lost, doubtful = watch.in_libraries()
        first_lost = next(iter([*patched, *lost]), None)
        if not first_lost and value is not getattr(request, "param", Special.MISSING):
            first_lost = lost_effects.shown_by(value, has_teardown and not own.changed)
        variables = (r.variable for r in reads if r.tells_the_rank and not r.by_a_library)
        effects = Effects(first_lost, own, watch.settings, has_teardown, next(variables, None))
        self.effects[fixturedef] = effects
        if has_teardown and doubtful:
            check = _refusing_undone(fixturedef.argname, effects, doubtful)
            request.addfinalizer(lambda: teardown.enter_context(check))
        return value


@contextlib.contextmanager
def _refusing_undone(name: str, effects: Effects, doubtful: list[Assignment]) -> Iterator[None]:
    """Runs around a fixture's teardown, and fails it if it takes a change in a library back."""
    in_force = [change for change in doubtful if not lost_effects.is_undone(change)]
    yield
    for change in in_force:
        if effects.relied_on and lost_effects.is_undone(change):
            pytest.fail(
                f"fixture {name!r} changed {describe(change.place)} until its teardown, but in the "
                f"pytest process, so the ranks of its tests ran without that. {ways_out(name)}",
                pytrace=False,
            )


class _Watch:
    """The state of this process before one fixture. What imports do is no change to it."""

    def __init__(self, conftests: dict[Any, types.ModuleType], in_ranks: OwnState) -> None:
        modules, libraries = _modules(sys.modules)
        self._in_ranks = in_ranks
        self._in_ranks.add(modules | conftests)
        self._libraries = LibraryState(libraries)
        self.own = OwnState(modules | conftests, self._libraries.homes)
        self.settings: set[process_settings.Name] = set()  # those that have changed
        self._settings = process_settings.current()

    def in_libraries(self) -> tuple[list[str], list[Assignment]]:
        """Words the lost effects, and lists the doubtful changes that are not carried anyway."""
        lost, doubtful = self._libraries.changes(self.own.names)
        carried = tuple(module for module, _, _ in self.settings)
        return lost, [
            change
            for change in doubtful
            if change.holder not in self.own and not str(change.place[0]).startswith(carried)
        ]

    def note_settings(self) -> None:
        self.settings |= process_settings.differences(self._settings, process_settings.current())

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        self.note_settings()
        known, handlers = set(sys.modules), lost_effects.log_handlers()
        try:
            yield
        finally:
            modules, libraries = _modules(sys.modules.keys() - known)
            self._libraries.add(libraries, lost_effects.log_handlers() - handlers)
            self._in_ranks.add(modules)
            self.own.add(modules)
            self._settings = process_settings.current()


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
    return {module.__file__: module for module in pytest_private.conftests(config)}


@contextlib.contextmanager
def _around_imports(
    around: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    """Runs each of this thread's imports of a new module in the context that `around` gives.

    Imports that an import makes are a part of it. The statement and `import_module` both run a
    module that they have found through `_load_unlocked` (Lib/importlib/_bootstrap.py).
    """
    bootstrap = importlib.import_module("importlib._bootstrap")
    plain, thread, busy = bootstrap._load_unlocked, threading.get_ident(), False

    def load(spec: object) -> object:
        __tracebackhide__ = True
        nonlocal busy
        if busy or threading.get_ident() != thread:
            return plain(spec)
        busy = True
        try:
            with around():
                return plain(spec)
        finally:
            busy = False

    with mock.patch.object(bootstrap, "_load_unlocked", load):
        yield
