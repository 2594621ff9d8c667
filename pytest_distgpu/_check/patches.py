"""Wraps functions and methods of torch, and puts them back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from .._core import torch_private
from . import c10d_private

Function = Callable[..., Any]
_INHERITED = object()


class _NotInherited:
    """A method that is wrapped only for instances of exactly its class."""

    def __init__(self, owner: type, plain: Any, wrapper: Function) -> None:
        self._owner, self._plain, self._wrapper = owner, plain, wrapper

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._wrapper, instance)
        return self._plain.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For tools that take a method from its class's `__dict__`, as `mock` does."""
        return self._plain(*args, **kwargs)


class Patches:
    """A set of wrappers that are taken off together."""

    def __init__(self) -> None:
        self._plain: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, wrap: Callable[[Any], Function]) -> None:
        """Replaces an attribute by `wrap(attribute)`, if this version of torch has it."""
        if (plain := getattr(owner, name, None)) is None:
            return
        wrapper: Any = wrap(plain)
        wrapper.__name__, wrapper.__doc__, wrapper.__wrapped__ = name, plain.__doc__, plain
        torch_private.hide_from_compiler(wrapper)
        c10d_private.forbid_inlining(wrapper)
        # Not `plain`, which has lost the binding of a pybind11 method.
        self._plain.append((owner, name, inspect.getattr_static(owner, name)))
        setattr(owner, name, wrapper)

    def wrap_virtual(self, owner: type, name: str, wrap: Callable[[Any], Function]) -> None:
        """The same for a virtual method of C++, which stays as it is for subclasses in Python.

        pybind11 would take the wrapper for their override, and call it again without end.
        """
        if hasattr(owner, name):
            plain = inspect.getattr_static(owner, name)
            self.wrap(owner, name, wrap)
            torch_private.hide_from_compiler(_NotInherited.__get__)
            c10d_private.forbid_inlining(_NotInherited.__get__)
            setattr(owner, name, _NotInherited(owner, plain, getattr(owner, name)))

    def add(self, owner: type, name: str, value: object) -> None:
        """Gives a class an attribute of its own, in place of one that it inherits."""
        self._plain.append((owner, name, _INHERITED))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._plain:
            owner, name, plain = self._plain.pop()
            if plain is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, plain)
