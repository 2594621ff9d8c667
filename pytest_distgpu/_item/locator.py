"""Finds the pytest process's tests again, in a session that collects for itself."""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from collections import UserList
from dataclasses import dataclass
from typing import Any

import pytest

from .._core import pickling
from .._core.errors import BadInput
from .._rank import loading
from . import pytest_private, rank_session
from .rank_session import Name


@dataclass(frozen=True)
class Locator:
    """Finds a test again, also when its id holds a value that was drawn at random."""

    index: int  # in the session's items, which a fork has too
    chain: tuple[Name, ...]
    name: str
    function: str
    indices: dict[str, int]
    params: dict[str, bytes]  # those that can be pickled
    location: object = None  # `Item.location`, which is slow to work out again

    def find(self) -> pytest.Function:
        assert rank_session.current is not None
        found: Any
        if not isinstance(rank_session.current.items, SessionItems):
            found = rank_session.current.items[self.index]
            return found  # type: ignore[no-any-return]
        siblings = [
            item
            for item in rank_session.items_under(rank_session.find(self.chain))
            if _function(item) == self.function
            and rank_session.name_of(item.parent or item) == self.chain[-1]
        ]
        candidates = [
            *(item for item in siblings if item.name == self.name),
            *(item for item in siblings if _indices(item) == self.indices),
            *(item for item in siblings if _indices(item).keys() == self.params.keys()),
        ]
        if not candidates:
            raise LookupError(f"collecting again in the rank did not find {self.name}")
        found = candidates[0]
        found.name = self.name
        for name, value in self.params.items():
            # Its own is better when it is the same: the test may compare by identity.
            if name in _indices(found) and pickle_param(found, name) != value:
                with contextlib.suppress(Exception):
                    found.callspec.params[name] = pickle.loads(value)
        return found  # type: ignore[no-any-return]


class SessionItems(UserList[pytest.Item]):
    """`session.items` for a rank that is no fork of pytest. A test's file is imported on demand."""

    def __init__(self, session: pytest.Session) -> None:
        chain = functools.cache(_chain)
        self._count = len(session.items)
        self._found: dict[int, pytest.Item] = {}
        # Pickled, since few ranks will look at it.
        self._pickled = pickle.dumps(
            [
                Locator(-1, chain(item.parent), item.name, _function(item), _indices(item), {})
                for item in session.items
            ]
        )

    @functools.cached_property
    def _locators(self) -> list[Locator]:
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]

    @functools.cached_property
    def data(self) -> list[pytest.Item]:  # type: ignore[override]
        return self[:]  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        locator = self._locators[index]
        if id(locator) not in self._found:
            with loading.contained():
                rank_session.collect_file(locator.chain)
            self._found[id(locator)] = locator.find()
        return self._found[id(locator)]

    def copy(self) -> Any:
        return self[:]

    def __add__(self, other: Any) -> Any:
        return [*self, *other]


def _chain(parent: Any) -> tuple[Name, ...]:
    return tuple(map(rank_session.name_of, parent.listchain()[1:]))


def _function(item: pytest.Item) -> str:
    return getattr(item, "originalname", item.name)


def _indices(item: pytest.Item) -> dict[str, int]:
    callspec = pytest_private.callspec(item)
    return dict(callspec.indices) if callspec else {}


def own_modules(item: pytest.Function) -> list[types.ModuleType]:
    """The test's file and the conftest files, which their names alone may not identify."""
    conftests = pytest_private.conftests(item.config)
    return [module for module in (item.module, *conftests) if isinstance(module, types.ModuleType)]


def pickle_param(item: pytest.Function, name: str) -> bytes | None:
    with contextlib.suppress(BadInput):
        return pickling.dumps(item.callspec.params[name], name, "", by_path=own_modules(item))
    return None


def locate(item: pytest.Function, index: int, with_params: bool) -> Locator:
    pickled = {name: pickle_param(item, name) for name in _indices(item) if with_params}
    return Locator(
        index,
        _chain(item.parent),
        item.name,
        item.originalname,
        _indices(item),
        {name: value for name, value in pickled.items() if value is not None},
        item.location,
    )
