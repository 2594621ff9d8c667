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
from dataclasses import dataclass, field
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
    """What one fixture has done."""

    own: Changes = field(default_factory=Changes)
    settings: set[process_settings.Name] = field(default_factory=set)  # those that it changed
    patches: list[str] = field(default_factory=list)  # words for what it changed in libraries
    lost: str | None = None  # what it did that cannot reach a rank
    has_teardown: bool = False
    rank_variable: str | None = None  # one of torchrun's that the user's code read, such as RANK
    relied_on: bool = False  # a distributed test has used it unmarked

    def keep(self, earlier: Effects) -> None:
        """Adds what an earlier setup did. To do that again changes nothing, and so is not seen."""
        self.own.changed = list(dict.fromkeys(earlier.own.changed + self.own.changed))
        self.settings |= earlier.settings
        if not earlier.has_teardown:
            self.patches += earlier.patches


class EffectWatcher:
    """A plugin that has the `Effects` of each wide-scoped fixture that a distributed test can use.

    It is made before any test runs, when the user's modules are as a rank will find them.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.effects: dict[Definition, Effects] = {}
        self._in_ranks = OwnState(_modules(sys.modules)[0] | _conftests(config))
        self._parents: set[pytest_private.Node] = set()

    def expect(self, test: pytest.Item) -> None:
        """From now on, watches all fixtures that `test` could ask for."""
        self._parents.add(test.parent or test)

    # Innermost, so that the work of other plugins' hooks is not put down to the fixture.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: Definition, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if context.current or not self._is_watched(fixturedef):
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
        effects, doubtful = watch.effects, watch.finish(value)
        effects.keep(self.effects.get(fixturedef, Effects()))
        effects.has_teardown = pytest_private.count_finalizers(fixturedef) > finalizers
        effects.lost = next(iter([*patched, *effects.patches]), effects.lost)
        if not effects.lost and value is not getattr(request, "param", Special.MISSING):
            may_be_recorder = effects.has_teardown and not effects.own.changed
            effects.lost = lost_effects.shown_by(value, may_be_recorder)
        variables = (r.variable for r in reads if r.tells_the_rank and not r.by_a_library)
        effects.rank_variable = next(variables, None)
        self.effects[fixturedef] = effects
        if effects.has_teardown and doubtful:
            check = _refusing_undone(fixturedef.argname, effects, doubtful)
            request.addfinalizer(lambda: teardown.enter_context(check))
        return value

    def _is_watched(self, fixture: Definition) -> bool:
        if (
            fixture.scope == "function"
            or is_marked(fixture)
            or package_of(fixture) in PROCESS_BOUND
        ):
            return False
        seen = (pytest_private.definitions(parent, fixture.argname) for parent in self._parents)
        return any(fixture in definitions for definitions in seen)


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
    """Works out the `effects` of one setup of a fixture. What imports do is not among them."""

    def __init__(self, conftests: dict[Any, types.ModuleType], in_ranks: OwnState) -> None:
        self.effects = Effects()
        self._in_ranks = in_ranks
        with self._contained():
            modules, libraries = _modules(sys.modules)
            self._in_ranks.add(modules | conftests)
            self._libraries = LibraryState(libraries)
            self._own = OwnState(modules | conftests, self._libraries.homes)
            self._settings = process_settings.current()

    def finish(self, value: object) -> list[Assignment]:
        """Takes the fixture's value, and lists the doubtful changes that are not carried anyway."""
        with self._contained():
            self._note_settings()
            self.effects.own = self._own.changes(value, self._in_ranks)
            self.effects.patches, doubtful = self._libraries.changes(self._own.names)
            carried = tuple(module for module, _, _ in self.effects.settings)
            return [
                change
                for change in doubtful
                if change.holder not in self._own and not str(change.place[0]).startswith(carried)
            ]
        return []

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        with self._contained():
            self._note_settings()
        known, handlers = set(sys.modules), lost_effects.log_handlers()
        try:
            yield
        finally:
            with self._contained():
                modules, libraries = _modules(sys.modules.keys() - known)
                self._libraries.add(libraries, lost_effects.log_handlers() - handlers)
                self._in_ranks.add(modules)
                self._own.add(modules)
                self._settings = process_settings.current()

    def _note_settings(self) -> None:
        now = process_settings.current()
        self.effects.settings |= process_settings.differences(self._settings, now)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """Keeps an error of ours from the fixture, and so from tests that are not distributed."""
        try:
            yield
        except Exception as error:
            unknown = f"may have an effect (looking for one raised {error!r})"
            self.effects.lost = self.effects.lost or unknown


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

    # A warning's stacklevel passes over frames of such a file (`_is_internal_frame` in warnings).
    load.__code__ = load.__code__.replace(co_filename="<distgpu in importlib._bootstrap>")
    with mock.patch.object(bootstrap, "_load_unlocked", load):
        yield
