"""Pickles the values of fixtures that run in the pytest process, and large ones only once."""

from __future__ import annotations

import pytest

from .._core import pickling
from .._core.large_values import ValueFile
from .._item import locator, pytest_private
from .._item.fixture_rules import Key
from .._item.pytest_private import Definition


class FixtureValues:
    """A plugin that keeps a large value's pickle until a fixture runs here, which may change it."""

    def __init__(self) -> None:
        self._pickles: dict[Definition, bytes] = {}
        self._files: dict[Definition, ValueFile] = {}

    def forget(self) -> None:
        """Has every value pickled anew when it is next wanted."""
        self._pickles.clear()

    def pickled(self, item: pytest.Function, key: Key, value: object) -> bytes:
        """A pickle that ranks can read until the fixture is torn down or pickled again."""
        __tracebackhide__ = True
        definition = _definition(item, key)
        if definition in self._pickles:
            return self._pickles[definition]
        self._close(definition)
        file = self._files[definition] = ValueFile(mapped=True)
        data = pickling.dumps(
            value,
            f"fixture {key[0]!r} runs in the pytest process, and its value",
            "Put @pytest_distgpu.per_rank under its @pytest.fixture, or name it in the ini option "
            "distgpu_per_rank, to build it in each rank instead.",
            by_path=locator.own_modules(item),
            large=file.destination,
        )
        if file.is_used:
            self._pickles[definition] = data
        else:
            self._close(definition)
        return data

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Definition) -> None:
        self._on_change(fixturedef)

    def pytest_fixture_post_finalizer(self, fixturedef: Definition) -> None:
        self._close(fixturedef)
        self._on_change(fixturedef)

    def _on_change(self, definition: Definition) -> None:
        if self._pickles and not definition.func.__module__.startswith("_pytest."):
            self.forget()

    def _close(self, definition: Definition) -> None:
        self._pickles.pop(definition, None)
        if file := self._files.pop(definition, None):
            file.close()


def _definition(item: pytest.Function, key: Key) -> Definition:
    return pytest_private.definitions(item, key[0])[-1 - key[1]]
