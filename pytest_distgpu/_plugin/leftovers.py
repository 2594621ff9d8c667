"""Notices what a fixture does with *leftovers*, the state that ranks do not start with.

Earlier tests and fixtures leave such state in the pytest process. To assign a value that is already
there changes nothing, so no comparison shows it. Nor can the leftovers be taken away while the
fixture runs, which would repeat what a flag says has been done, or all go to the ranks, which would
get a cached rank of 0. So the fixture is observed, and reads the objects that it would anyway.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._item import program_state
from .._item.program_state import Assignment

Variable = tuple[types.ModuleType, str]
_looked_up: list[dict[types.ModuleType, set[str]]] = []  # one for each setup that is under way


@contextlib.contextmanager
def noting_lookups(variables: Iterable[Variable]) -> Iterator[set[Variable]]:
    """Yields a set that, after the block, has those of these globals that any code looked up."""
    used: set[Variable] = set()
    names: dict[types.ModuleType, set[str]] = {}
    decoys: dict[types.ModuleType, dict[str, str]] = {}
    for module, name in variables:
        decoys.setdefault(module, {})[name] = _decoy(name, names.setdefault(module, set()))
    _looked_up.append(names)
    with unnoted():
        for module, of_module in decoys.items():
            _refill(vars(module), dict.fromkeys(of_module.values()))
    try:
        yield used
    finally:
        _looked_up.pop()
        with unnoted():
            for module, of_module in decoys.items():
                used.update((module, name) for name in of_module if name in names[module])
                for decoy in of_module.values():
                    vars(module).pop(decoy, None)
                _refill(vars(module), {})  # Python's fast lookups need a dict of plain strings


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """Forgets the block's lookups, which are the plugin's own."""
    earlier = [(names, names.copy()) for setup in _looked_up for names in setup.values()]
    try:
        yield
    finally:
        for names, copy in earlier:
            names.intersection_update(copy)


def _decoy(name: str, looked_up: set[str]) -> str:
    """A key for a module's globals that adds `name` to the set when that is read or assigned.

    A dict compares a name with each earlier key of the same hash (Objects/dictobject.c). The key
    is spelt as Python's own are, which code that lists the globals leaves out.
    """
    methods = {
        "__hash__": staticmethod(name.__hash__),
        "__eq__": staticmethod(looked_up.add),  # its None says that they differ
        "__reduce__": lambda self: (str, (str(self),)),
    }
    decoy: str = type("Decoy", (str,), methods)(f"__distgpu_{name}__")
    return decoy


def _refill(table: dict[str, Any], first: dict[str, Any]) -> None:
    """Puts `first` ahead of a dict's items, in one call into C: no thread finds the dict empty."""
    steps = [
        functools.partial(first.update, table),
        table.clear,
        functools.partial(table.update, first),
    ]
    list(map(operator.methodcaller("__call__"), steps))


@contextlib.contextmanager
def noting_repeats(patches: Iterable[Assignment]) -> Iterator[list[Assignment]]:
    """Yields a list that, after the block, has the patches that it made again.

    Each is in force, on a module or on a class.
    """
    repeated: list[Assignment] = []
    with contextlib.ExitStack() as stack:
        for patch in patches:
            noting = _on_class if isinstance(patch.holder, type) else _on_module
            stack.enter_context(noting(patch, functools.partial(repeated.append, patch)))
        yield repeated


@contextlib.contextmanager
def _on_module(patch: Assignment, note: Callable[[], None]) -> Iterator[None]:
    kind: Any = type(patch.holder)

    def assign(module: object, name: str, value: object) -> None:
        old = program_state.entry(module, name)
        if name == patch.place[-1] and old is patch.after and _are_alike(value, old):
            note()
        kind.__setattr__(module, name, value)

    noting = type(kind.__name__, (kind,), {"__setattr__": assign, "__slots__": ()})
    object.__setattr__(patch.holder, "__class__", noting)
    try:
        yield
    finally:
        object.__setattr__(patch.holder, "__class__", kind)


def _are_alike(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (int, float, str) and first == second)


@contextlib.contextmanager
def _on_class(patch: Assignment, note: Callable[[], None]) -> Iterator[None]:
    """Puts a descriptor in the patch's place. It gives the patch, and an assignment replaces it."""
    kind: Any = patch.holder
    name, value = str(patch.place[-1]), patch.after

    class Descriptor:
        def __get__(self, instance: object, owner: type | None = None) -> object:
            bind = getattr(type(value), "__get__", None)
            return bind(value, instance, owner) if bind else value

    type.__setattr__(kind, name, descriptor := Descriptor())
    try:
        yield
    finally:
        if vars(kind).get(name) is descriptor:
            type.__setattr__(kind, name, value)
        elif vars(kind).get(name) is value:
            note()
