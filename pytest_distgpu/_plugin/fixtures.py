"""The fixtures `with_comms`, `rank` and `world_size`."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

import pytest

from .._item import pytest_private
from .._item.fixture_rules import per_rank

if TYPE_CHECKING:
    from .._rank.context import Rank
    from .._rank.group import Comms


@per_rank
def with_comms() -> Comms:
    """The default process group, open. A test that uses this runs on several ranks."""
    __tracebackhide__ = True
    _this_rank("the with_comms fixture")
    from .._rank import group

    return group.open_default()  # the rank closes it, once its peers have finished too


@per_rank
def rank() -> int:
    """This process's rank, in a distributed test."""
    __tracebackhide__ = True
    return _this_rank("the rank fixture").start.rank


@per_rank
def world_size() -> int:
    """The number of ranks, in a distributed test."""
    __tracebackhide__ = True
    return _this_rank("the world_size fixture").start.world_size


def _this_rank(what: str) -> Rank:
    __tracebackhide__ = True
    from .._rank import context

    return context.require(what)


def register(config: pytest.Config) -> None:
    """Adds the three fixtures."""
    holder = types.ModuleType(__name__)
    for function in (with_comms, rank, world_size):
        setattr(holder, function.__name__, pytest.fixture(scope="session")(function))
    # Any fixture of the same name wins, also one of a plugin that was loaded before us.
    pytest_private.register_lowest(config, holder, "distgpu-fixtures")


def uses_with_comms(node: pytest.Function) -> bool:
    """Whether the test uses our `with_comms`, and not a project's own fixture of that name."""
    if "with_comms" not in node.fixturenames:
        return False
    for definition in reversed(pytest_private.definitions(node, "with_comms")):
        if definition.func is with_comms:
            return True
        if "with_comms" not in definition.argnames:
            break
    return False
