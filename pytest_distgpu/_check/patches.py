"""Wraps functions and methods of torch, and puts them back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._core import torch_private
from . import c10d_private

Function = Callable[..., Any]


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

    def undo(self) -> None:
        while self._plain:
            setattr(*self._plain.pop())
