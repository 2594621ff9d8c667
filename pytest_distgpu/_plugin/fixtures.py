"""The fixtures `with_comms`, `rank` and `world_size`."""

from __future__ import annotations

import types

import pytest

from .._item import pytest_private
from .._item.fixture_rules import per_rank
from .._rank import context, group
from .._rank.group import Comms


@per_rank
def with_comms() -> Comms:
    """The default process group, open. A test that uses this runs on several ranks."""
    __tracebackhide__ = True
    context.require("the with_comms fixture")
    return group.open_default()  # the rank closes it, once its peers have finished too


@per_rank
def rank() -> int:
    """This process's rank, in a distributed test."""
    __tracebackhide__ = True
    return context.require("the rank fixture").start.rank


@per_rank
def world_size() -> int:
    """The number of ranks, in a distributed test."""
    __tracebackhide__ = True
    return context.require("the world_size fixture").start.world_size


def register(config: pytest.Config) -> None:
    holder = types.ModuleType(__name__)
    for function in (with_comms, rank, world_size):
        setattr(holder, function.__name__, pytest.fixture(scope="session")(function))
    # Any fixture of the same name wins, also one of a plugin that was loaded before us.
    pytest_private.register_lowest(config, holder, "distgpu-fixtures")


def uses_with_comms(node: pytest.Function) -> bool:
    """Ours, that is, and not a project's own fixture of that name."""
    if "with_comms" not in node.fixturenames:
        return False
    for definition in reversed(pytest_private.definitions(node, "with_comms")):
        if definition.func is with_comms:
            return True
        if "with_comms" not in definition.argnames:
            break
    return False
