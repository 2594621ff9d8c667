"""The `distgpu` mark, by which `-m` selects distributed tests."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING

import pytest

from .._core.errors import BadInput
from .._item import LABEL
from .._unittest import case_needs
from . import marks

if TYPE_CHECKING:
    from .coordinator import Coordinator


def update(item: pytest.Item, coordinator: Coordinator, *, selected: bool) -> None:
    """Marks a test if it is distributed. `selected` says that `-k` and `-m` have been applied.

    Until then, a `world_size` property is read only if `-m` asks for sizes. It is the user's code,
    which may raise, or start CUDA and so rule out a fork.
    """
    asked = "world_size" in item.config.getoption("markexpr", "")
    distributed, size = marks.asks_for_ranks(item, coordinator.settings), None
    if selected or asked or not (distributed and _has_size_property(item)):
        with contextlib.suppress(BadInput):  # the test will fail for that, if it runs
            if wanted := coordinator.requirements(item):
                size = wanted.needs.world_size
                distributed = bool(size or wanted.launches_itself)
                if distributed and asked and not size and (cls := getattr(item, "cls", None)):
                    # It starts its own ranks, as many as its class says.
                    size = case_needs.sizes(cls, item.name, coordinator.settings)[0]
    if distributed:
        item.own_markers[:] = [mark for mark in item.own_markers if mark.name != LABEL]
        decorator = getattr(pytest.mark, LABEL).with_args(world_size=size)
        item.add_marker(decorator)
        if not selected and item.config.getoption("keyword", ""):
            object.__setattr__(decorator.mark, "name", _NoKeyword(LABEL))


def _has_size_property(item: pytest.Item) -> bool:
    attribute = inspect.getattr_static(getattr(item, "cls", None), "world_size", None)
    return isinstance(attribute, property | case_needs.CACHED_PROPERTY)


class _NoKeyword(str):
    """A mark's name that `-k` does not find: `-k "not gpu"` must not drop every test of ours."""

    def lower(self) -> str:
        return ""
