"""Watches what wide-scoped fixtures do to the pytest process, which is not where the test runs.

Changes to the user's own modules (`own_state.py`) and to some settings (`process_settings.py`) can
be carried to the ranks. `lost_effects.py` has what cannot, and `leftovers.py` what changes nothing
because an earlier test has done the same.
"""

from __future__ import annotations

import contextlib
import functools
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

from .._core import torch_private
from .._core.environment import RankReads, Read, file_of, is_library
from .._item import process_settings, pytest_private
from .._item.fixture_rules import PROCESS_BOUND, is_marked, package_of
from .._item.program_state import Assignment, Special, describe
from .._item.pytest_private import Definition
from .._item.received_fixtures import ways_out
from .._rank import context
from . import leftovers, lost_effects
from .lost_effects import LibraryState
from .own_state import Changes, Leftovers, OwnState


@dataclass
class Effects:
    """What one fixture has done."""

    own: Changes = field(default_factory=Changes)
    settings: set[process_settings.Name] = field(default_factory=set)  # those that it changed
    left_settings: set[process_settings.Name] = field(default_factory=set)  # it may have set them
    patches: list[str] = field(default_factory=list)  # words for what it changed in libraries
    lost: str | None = None  # what it did that cannot reach a rank
    has_teardown: bool = False
    rank_variable: str | None = None  # one of torchrun's that the user's code read, such as RANK
    relied_on: bool = False  # a distributed test has used it unmarked

    def keep(self, earlier: Effects) -> None:
        """Adds what an earlier setup did, which is then known to be no mere leftover."""
        self.own.changed = list(dict.fromkeys(earlier.own.changed + self.own.changed))
        self.settings |= earlier.settings
        if not earlier.has_teardown:
            self.patches += earlier.patches


class EffectWatcher:
    """A plugin that has the `Effects` of each wide-scoped fixture that ranks could use."""

    def __init__(self, config: pytest.Config) -> None:
        self.effects: dict[Definition, Effects] = {}
        self._config = config
        self._parents: set[pytest_private.Node] = set()
        self._is_needed = False  # whether any fixture is watched

    def expect(self, test: pytest.Item) -> None:
        """From now on, watches all fixtures that `test` could ask for."""
        parent = test.parent or test
        is_new = parent not in self._parents
        self._parents.add(parent)
        if is_new and not self._is_needed:
            names = pytest_private.fixture_names(test.session)
            seen = (d for name in names for d in pytest_private.definitions(parent, name))
            self._is_needed = not names or any(map(self._is_watched, seen))

    @functools.cached_property
    def _in_ranks(self) -> _Snapshot:
        """What ranks start with: the state before the first test, and each later import."""
        return _Snapshot(self._config, errors=[])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with contextlib.ExitStack() as stack:
            if self._is_needed and not context.current:
                with contextlib.suppress(Exception):  # it is raised again for a watched fixture
                    stack.enter_context(_around_imports(self._in_ranks.importing))
            return (yield)

    # Innermost, so that the work of other plugins' hooks is not put down to the fixture.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: Definition, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if context.current or not self._is_watched(fixturedef):
            return (yield)
        watch = _Watch(request.config, lambda: self._in_ranks)
        teardown = contextlib.ExitStack()
        request.addfinalizer(teardown.close)  # it runs after the fixture's own teardown
        finalizers = pytest_private.count_finalizers(fixturedef)
        inputs = _inputs(fixturedef, request)
        reads: list[Read] = []
        with lost_effects.noting_patchers() as patched, watch.setup(), RankReads(reads.append):
            value = yield
        effects, doubtful = watch.effects, watch.finish(value, inputs)
        effects.keep(self.effects.get(fixturedef, Effects()))
        effects.has_teardown = pytest_private.count_finalizers(fixturedef) > finalizers
        unknown = [f"may have an effect (looking for one raised {e!r})" for e in watch.errors]
        effects.lost = next(iter([*patched, *effects.patches, *unknown]), None)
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


def _inputs(fixture: Definition, request: pytest.FixtureRequest) -> list[object]:
    """What a fixture can reach without looking up a global."""
    inputs = [fixture.func, getattr(request, "param", None)]
    if "request" in fixture.argnames or isinstance(fixture.func, types.MethodType):
        inputs.append(request.cls if fixture.scope == "class" else None)
    return [*inputs, *map(request.getfixturevalue, fixture.argnames)]


class _Snapshot:
    """The state of all modules, and the settings. What later imports do is added to it."""

    def __init__(self, config: pytest.Config, errors: list[Exception]) -> None:
        modules, libraries = _modules(sys.modules)
        self.libraries = LibraryState(libraries)
        self.own = OwnState(modules | _conftests(config), self.libraries.homes)
        self.settings = process_settings.current()
        self._errors = errors

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        known = set(sys.modules)
        with _contained(self._errors):
            handlers, before = lost_effects.log_handlers(), process_settings.current(known)
        try:
            yield
        finally:
            with _contained(self._errors):
                modules, libraries = _modules(sys.modules.keys() - known)
                self.libraries.add(libraries, lost_effects.log_handlers() - handlers)
                self.own.add(modules)
                after = process_settings.current(known)
                for name in process_settings.differences(before, after):
                    if self.settings.get(name) == before.get(name):  # else it differs already
                        self.settings[name] = after.get(name)


class _Watch:
    """Works out the `effects` of one setup of a fixture. What imports do is not among them."""

    def __init__(self, config: pytest.Config, in_ranks: Callable[[], _Snapshot]) -> None:
        self.effects = Effects()
        self.errors: list[Exception] = []
        with _contained(self.errors):
            self._in_ranks, self._before = in_ranks(), _Snapshot(config, self.errors)

    @contextlib.contextmanager
    def setup(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _contained(self.errors):
                before, in_ranks = self._before, self._in_ranks
                stack.enter_context(_around_imports(before.importing))
                in_ranks.own.add(before.own.modules)  # any that was loaded without an import
                self._left = Leftovers(before.own, in_ranks.own)
                self._setters = process_settings.left(in_ranks.settings, before.settings)
                variables = self._left.variables.union(*self._setters.values())
                patches = before.libraries.patches(before.own.names, in_ranks.libraries)
                self._repeated = stack.enter_context(leftovers.noting_repeats(patches))
                self._used = stack.enter_context(leftovers.noting_lookups(variables))
            yield

    def finish(self, value: object, inputs: list[object]) -> list[Assignment]:
        """Takes the fixture's value, and lists the doubtful changes that are not carried anyway."""
        effects = self.effects
        with _contained(self.errors):
            before, in_ranks = self._before, self._in_ranks
            effects.settings = process_settings.differences(
                before.settings, process_settings.current()
            )
            effects.left_settings = {
                name for name, by in self._setters.items() if not by or by & self._used
            }
            repeated = self._left.repeated(self._used)
            left = self._left.within_reach(self._used, inputs)
            effects.own = before.own.changes(value, in_ranks.own, repeated, left)
            effects.patches, doubtful = before.libraries.changes(
                before.own.names, in_ranks.libraries
            )
            effects.patches += [f"patches {describe(patch.place)}" for patch in self._repeated]
            # Those of "torch" itself lie in C++.
            carried = tuple(module for module, _, _ in effects.settings if module != "torch")
            return [
                change
                for change in doubtful
                if change.holder not in before.own and not str(change.place[0]).startswith(carried)
            ]
        return []


@contextlib.contextmanager
def _contained(errors: list[Exception]) -> Iterator[None]:
    """Keeps our code, its lookups and its errors from the user's, and so from ordinary tests."""
    try:
        with torch_private.compiler_off(), leftovers.unnoted():
            yield
    except Exception as error:
        errors.append(error)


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
