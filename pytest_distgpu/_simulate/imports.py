"""Runs a function on a module once it has been imported, so that slow imports can wait."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


def after_import(module: str, action: Callable[[], None]) -> None:
    if module in sys.modules:
        action()
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(module, []).append(action)


class _Finder:
    """Finds a module as the other finders would, and adds the actions to its loader."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        actions = _waiting.pop(name, None)
        if actions is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = actions
        if spec and spec.loader:
            spec.loader = _LoaderWithActions(spec.loader, actions)  # type: ignore[assignment]
        return spec


class _LoaderWithActions:
    def __init__(self, loader: Any, actions: list[Callable[[], None]]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for action in self._actions:
            action()
