"""Watches what wide-scoped fixtures do to the pytest process, which is not where the test runs.

Changes to the user's own modules can be carried to the ranks. Patches, mocks and torch's global
settings cannot.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import types
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest

from .._core.environment import file_of, is_library
from .._item import program_state, pytest_private
from .._item.fixture_rules import PROCESS_BOUND, package_of
from .._item.program_state import PLAIN_HOLDERS, Place, Snapshot
from .._item.pytest_private import Definition
from .._rank import context

_FAKING = ("unittest.mock", "mock.mock", "freezegun.api", "time_machine", "_pytest.monkeypatch")


@dataclass(frozen=True)
class Effects:
    """What the setup of one fixture did."""

    lost: str | None  # what it did that cannot reach a rank
    changed: list[tuple[types.ModuleType, Place]]
    has_teardown: bool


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
        own, libraries = _modules(request.config)
        names = {module.__name__ for module in own.values()}
        own_state = Snapshot(own, functools.partial(_is_own_state, names))
        library_state = Snapshot(libraries, None)
        settings, finalizers = _torch_settings(), pytest_private.count_finalizers(fixturedef)
        with _noting_patchers() as patchers:
            value = yield
        lost = [f"patches {name}" for patcher in patchers for name in _patched_by(patcher)]
        for place, _ in library_state.changes():
            if _made_in(program_state.read(libraries[str(place[0])], place), {*names, *_FAKING}):
                lost.append(f"patches {program_state.describe(place)}")
        now = _torch_settings()
        lost += [f"changes torch's {name}" for name in settings if now[name] != settings[name]]
        if value is None and getattr(request, "param", "none given") is not None:
            lost.append("gives None, so it is there for an effect")
        self.effects[fixturedef] = Effects(
            next(iter(lost), None),
            [(own[place[0]], place) for place, _ in own_state.changes()],
            pytest_private.count_finalizers(fixturedef) > finalizers,
        )
        return value


def refuse_fakes(value: object) -> None:
    if not isinstance(value, type | types.FunctionType) and _made_in(value, _FAKING):
        raise pickle.PicklingError("a copy of a mock or a patcher would record and change nothing")


def _modules(config: pytest.Config) -> tuple[dict[Any, types.ModuleType], dict[str, object]]:
    """The user's own modules by their files, and all others by their names."""
    own: dict[Any, types.ModuleType] = {}
    libraries: dict[str, object] = {}
    for name, module in list(sys.modules.items()):
        if os.path.isabs(file := file_of(name)) and not is_library(file):
            own[file] = module
        elif not name.startswith(("pytest_distgpu", "_distgpu_private")):
            libraries[name] = module
    for name, plugin in config.pluginmanager.list_name_plugin():
        if name.endswith("conftest.py") and isinstance(plugin, types.ModuleType):
            own[plugin.__file__] = plugin  # of those that share a name, sys.modules has the last
    return own, libraries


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


def _torch_settings() -> dict[str, object]:
    if not (torch := sys.modules.get("torch")):
        return {}
    return {
        "default dtype": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "grad mode": torch.is_grad_enabled(),
        "anomaly mode": torch.is_anomaly_enabled(),
        "autocast mode": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "use of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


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
