"""Finds out what a piece of code changes in modules and in the objects that those hold."""

from __future__ import annotations

import argparse
import enum
import operator
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

# A root, and then the attribute names or dictionary keys that lead from it to a value.
Place = tuple[Hashable, ...]
PLAIN_HOLDERS = (dict, list, set, deque, types.SimpleNamespace, argparse.Namespace)
# Python's own records in modules and classes.
_INTERNAL = {"__annotations__", "__builtins__", "__slotnames__", "__warningregistry__"}


class Special(enum.Enum):
    MISSING = "no value"
    ITEMS = "the key under which a list, a set or a deque has all of its items"


class Assignment(NamedTuple):
    """A place that has another value, with the object that holds it."""

    place: Place
    holder: object
    before: object
    after: object


class StateCopy:
    """Shallow copies of some roots, and of each object below them that `enter` accepts."""

    def __init__(
        self, roots: Mapping[Any, object], enter: Callable[[Any], bool], depth: int = 5
    ) -> None:
        self._copies: dict[int, tuple[Place, object, dict[Any, object]]] = {}
        self._enter, self._depth = enter, depth
        self.add(roots)

    def add(self, roots: Mapping[Any, object]) -> None:
        """Copies more roots as they are now. What has been copied before keeps that copy."""
        enter, depth = self._enter, self._depth
        pending: deque[tuple[Place, object]] = deque(((n,), root) for n, root in roots.items())
        while pending:
            place, holder = pending.popleft()
            if id(holder) not in self._copies:
                copy = _copy(holder)
                self._copies[id(holder)] = place, holder, copy
                if len(place) < depth:
                    inner = [(k, v) for k, v in copy.items() if enter(v) and k not in _INTERNAL]
                    pending += [((*place, key), value) for key, value in inner]

    def changes(self) -> Iterator[Assignment]:
        for place, holder, old in self._copies.values():
            new = _copy(holder)
            if Special.ITEMS in old:
                before, after = old[Special.ITEMS], new[Special.ITEMS]
                if not _same(before, after):
                    yield Assignment((*place, Special.ITEMS), holder, before, after)
            elif not (_same(old, new) and _same(old.values(), new.values())):
                for key in old | new:
                    before, after = old.get(key, Special.MISSING), new.get(key, Special.MISSING)
                    ignored = before is Special.MISSING and _is_by_a_tool(holder, key, after)
                    if before is not after and not ignored and key not in _INTERNAL:
                        yield Assignment((*place, key), holder, before, after)


def read(root: object, place: Place) -> object:
    value = root
    for key in place[1:]:
        value = _entries(value).get(key, Special.MISSING)
    return value


def write(root: object, place: Place, value: Any) -> None:
    holder: Any = read(root, place[:-1])
    key: Any = place[-1]
    if key is Special.ITEMS:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(value)
    elif value is not Special.MISSING and isinstance(holder, type):
        setattr(holder, key, value)
    elif value is not Special.MISSING:
        _entries(holder)[key] = value
    elif key in _entries(holder) and isinstance(holder, type):
        delattr(holder, key)
    elif key in _entries(holder):
        del _entries(holder)[key]


def parts(holder: object) -> list[object]:
    """The values of an object's attributes, of a dict's keys or of a tuple's places."""
    return list(_copy(holder).values())


def describe(place: Place) -> str:
    return ".".join(str(key) for key in place if key is not Special.ITEMS)


def _is_by_a_tool(holder: object, key: object, value: object) -> bool:
    """Whether a new entry is a module that was imported, or a global that Dynamo generated.

    For the second, see `install_global` in torch/_dynamo/output_graph.py.
    """
    if issubclass(type(value), types.ModuleType):
        return True
    return type(holder) is types.ModuleType and str(key).startswith("__")


def _copy(holder: object) -> dict[Any, object]:
    """Copies the entries without a subclass's methods, which may import, or raise."""
    entries = _entries(holder)
    if type(entries) in (dict, types.MappingProxyType):
        return entries.copy()  # type: ignore[no-any-return]
    return dict(dict.items(entries) if issubclass(type(entries), dict) else entries)


def _entries(holder: Any) -> Any:
    kind = type(holder)  # not isinstance(), which would wake a lazy proxy
    if issubclass(kind, dict):
        return holder
    if issubclass(kind, (list, set, deque)):
        return {Special.ITEMS: tuple(holder)}
    if issubclass(kind, tuple):
        return dict(enumerate(holder))
    if issubclass(kind, type):
        return type.__getattribute__(holder, "__dict__")
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
