"""Finds out what a piece of code changes in modules and in the objects that those hold."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import enum
import functools
import operator
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A root, and then the attribute names, keys or indexes that lead from it to a value.
Place = tuple[Hashable, ...]
PLAIN_HOLDERS = (dict, list, set, deque, types.SimpleNamespace, argparse.Namespace)
_SEQUENCES = (list, set, deque, tuple)  # these change as a whole
_DEEPEST = 100  # levels below a root
_MOST_ITEMS = 1000  # of a container whose items are looked into, one by one
# Python's own records in modules and classes.
_INTERNAL = {
    *("__annotations__", "__builtins__", "__slotnames__", "__warningregistry__"),
    *("__loader__", "__spec__", "__dataclass_fields__", "_abc_impl"),
}


class Special(enum.Enum):
    MISSING = "no value"
    ITEMS = "the key under which a list, a set or a deque has all of its items"
    VALUE = "the key under which a context variable has its value"
    ATTRIBUTES = "the key under which a subclass of dict has its `__dict__`"


class Assignment(NamedTuple):
    """A place that has another value, with the object that holds it."""

    place: Place
    holder: object
    before: object
    after: object


class _Copied(NamedTuple):
    place: Place
    holder: object
    keys: Sequence[Any]
    values: Sequence[object]


class StateCopy:
    """Shallow copies of some roots, and of each object below them that `enter` accepts."""

    def __init__(self, roots: Mapping[Any, object], enter: Callable[[Any], bool]) -> None:
        self._copies: dict[int, _Copied] = {}
        self._enter = enter
        self.add(roots)

    def add(self, roots: Mapping[Any, object]) -> None:
        """Copies more roots as they are now. What has been copied before keeps that copy."""
        enter, copies = self._enter, self._copies
        pending: deque[tuple[Place, object]] = deque(((n,), root) for n, root in roots.items())
        while pending:
            place, holder = pending.popleft()
            if id(holder) in copies:
                continue
            keys, values = _entries(holder)
            copies[id(holder)] = _Copied(place, holder, keys, values)
            if len(place) < _DEEPEST and not is_large(holder):
                pending += [
                    ((*place, key), value)
                    for key, value in zip(keys, values, strict=False)
                    if key not in _INTERNAL and enter(value) and id(value) not in copies
                ]

    def __contains__(self, holder: object) -> bool:
        return id(holder) in self._copies

    def place_of(self, holder: object) -> Place:
        """The shortest way to an object that has been copied."""
        return self._copies[id(holder)].place

    def holding(self, ids: Collection[int]) -> Iterator[Assignment]:
        """Each place that held one of these objects."""
        for place, holder, keys, values in self._copies.values() if ids else ():
            for key, value in zip(keys, values, strict=False):
                if id(value) in ids:
                    yield Assignment((*place, key), holder, value, value)

    def changes(self) -> Iterator[Assignment]:
        for place, holder, old_keys, old_values in self._copies.values():
            keys, values = _entries(holder)
            if issubclass(type(holder), _SEQUENCES):
                if not are_same(old_values, values):
                    yield Assignment((*place, Special.ITEMS), holder, old_values, values)
            elif not (are_same(old_values, values) and are_same(old_keys, keys)):
                old = dict(zip(old_keys, old_values, strict=True))
                new = dict(zip(keys, values, strict=True))
                yield from differences(place, holder, old, new)


def differences(
    place: Place, holder: object, old: dict[Any, object], new: dict[Any, object]
) -> Iterator[Assignment]:
    """What differs between two copies of a holder's entries."""
    for key in old | new:
        before, after = old.get(key, Special.MISSING), new.get(key, Special.MISSING)
        ignored = before is Special.MISSING and _is_by_a_tool(holder, key, after)
        if before is not after and not ignored and key not in _INTERNAL:
            yield Assignment((*place, key), holder, before, after)


def is_large(value: Any) -> bool:
    """Whether it is a container with too many items to look into each."""
    for base in (dict, *_SEQUENCES):
        if issubclass(type(value), base):
            return base.__len__(value) > _MOST_ITEMS
    return False


def entry(holder: Any, key: Hashable) -> object:
    """The value under one key, or `Special.MISSING`."""
    if issubclass(type(holder), dict) and key is not Special.ATTRIBUTES:
        return dict.get(holder, key, Special.MISSING)
    keys, values = _entries(holder)
    if key is Special.ITEMS:
        return values
    return values[keys.index(key)] if key in keys else Special.MISSING


def read(root: object, place: Place) -> object:
    return functools.reduce(entry, place[1:], root)


def write(holder: Any, key: Any, value: Any) -> None:
    """Sets an entry, or removes it if the value is `Special.MISSING`."""
    kind, missing = type(holder), value is Special.MISSING
    if missing and entry(holder, key) is Special.MISSING:
        return
    if key is Special.ITEMS:
        holder.clear()
        (holder.update if issubclass(kind, set) else holder.extend)(value)
    elif key is Special.ATTRIBUTES:
        object.__setattr__(holder, "__dict__", value)
    elif issubclass(kind, type) and missing:
        delattr(holder, key)
    elif issubclass(kind, type):
        setattr(holder, key, value)
    elif (field := _fields(kind).get(key)) and missing:
        field.__delete__(holder)
    elif field:
        field.__set__(holder, value)
    else:
        entries = holder if issubclass(kind, (dict, list, deque)) else _vars(holder)
        if missing:
            del entries[key]
        else:
            entries[key] = value


def table_of(holder: Any) -> dict[Any, object]:
    """A copy of a dict's items, or of any other object's `__dict__`."""
    table = holder if issubclass(type(holder), dict) else _vars(holder)
    if type(table) in (dict, types.MappingProxyType):
        return table.copy()  # type: ignore[no-any-return]
    return dict(dict.items(table)) if issubclass(type(table), dict) else {}


def parts(holder: object) -> Sequence[object]:
    """The values of an object's attributes, or of a container's items."""
    return _entries(holder)[1]


def describe(place: Place) -> str:
    return ".".join(str(key) for key in place if not isinstance(key, Special))


def _is_by_a_tool(holder: object, key: object, value: object) -> bool:
    """Whether a new entry is a module that was imported, or a global that Dynamo generated.

    For the second, see `install_global` in torch/_dynamo/output_graph.py.
    """
    if issubclass(type(value), types.ModuleType):
        return True
    return type(holder) is types.ModuleType and str(key).startswith("__")


def _entries(holder: Any) -> tuple[Sequence[Any], Sequence[object]]:
    """Copies the keys and the values, without a subclass's methods, which may import, or raise.

    The items of a set have no keys.
    """
    kind = type(holder)  # not isinstance(), which would wake a lazy proxy
    if issubclass(kind, (type, types.ModuleType, dict)):
        entries = table_of(holder)
        if issubclass(kind, dict) and kind is not OrderedDict and kind.__dictoffset__:
            entries[Special.ATTRIBUTES] = _vars(holder)
    elif issubclass(kind, _SEQUENCES):
        base: Any = next(base for base in _SEQUENCES if issubclass(kind, base))
        items = tuple(base.__iter__(holder))
        return () if issubclass(kind, set) else range(len(items)), items
    elif kind is contextvars.ContextVar:
        entries = {Special.VALUE: holder.get(Special.MISSING)}
    else:
        entries = table_of(holder)
        for name, field in _fields(kind).items():
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                entries[name] = field.__get__(holder)
    return tuple(entries), tuple(entries.values())


def _vars(holder: Any) -> Any:
    """`vars(holder)`, without running a `__getattribute__` of its class."""
    if issubclass(type(holder), type):
        return type.__getattribute__(holder, "__dict__")
    base: Any = threading.local if issubclass(type(holder), threading.local) else object
    try:
        return base.__getattribute__(holder, "__dict__")
    except Exception:  # it has none, or it is a proxy whose property raises
        return {}


def _fields(kind: type) -> dict[Any, Any]:
    """The descriptors of what an object keeps outside its `__dict__`, by their names."""
    if kind is types.FunctionType:
        return {n: vars(kind)[n] for n in ("__closure__", "__defaults__", "__kwdefaults__")}
    if kind is types.CellType:
        return {"cell_contents": vars(kind)["cell_contents"]}
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (pair for attributes in slotted for pair in attributes.items())
    return {name: field for name, field in members if type(field) is types.MemberDescriptorType}


def are_same(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
