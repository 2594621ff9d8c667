"""Turns a test into a job, and runs the fixtures whose values its ranks are given."""

from __future__ import annotations

import itertools

import pytest

from .._core.messages import LoadStep
from .._core.policy import Policy
from .._core.settings import Settings
from .._item import item_job, locator, pytest_private
from .._item.item_job import ItemJob
from .._item.rank_session import Boot, Collect, name_of
from .fixture_values import FixtureValues

_numbers = itertools.count()


def steps(item: pytest.Function, boot: Boot) -> tuple[LoadStep, ...]:
    """What a process that is no fork of pytest must load to have the test."""
    nodes = item.listchain()[1:]
    depth = next(i for i, node in enumerate(nodes) if isinstance(node, pytest.File))
    names = tuple(map(name_of, nodes[: depth + 1]))  # type: ignore[arg-type]
    return (boot, *(Collect(names[:end]) for end in (depth, depth + 1) if end))


def make(
    item: pytest.Function,
    index: int,
    settings: Settings,
    policy: Policy,
    forked: bool,
    fixtures: FixtureValues,
) -> ItemJob:
    """Runs the fixtures that run once, and returns the test's job."""
    __tracebackhide__ = True
    rules = item_job.fixture_rules(item, settings, policy)
    direct = _added(item).union(pytest_private.initial_fixtures(item))
    roots = [name for name in item.fixturenames if name in direct]
    in_ranks, shared = rules.split(roots, pytest_private.asked_fixtures(item))
    order = {name: position for position, name in enumerate(item.fixturenames)}
    in_order = sorted(shared, key=lambda key: order.get(key[0], len(order)))
    values = {key: pytest_private.fixture_value(item, *key) for key in in_order}
    delivery = fixtures.begin(item, rules, values, [key for key in values if shared[key]])
    base = pytest_private.base_temp(item.config)
    handlers = pytest_private.log_handlers(item.config)
    return ItemJob(
        locator.locate(item, index, with_params=policy.params_from_pytest and not forked),
        settings,
        policy,
        frozenset(in_ranks),
        delivery,
        base and f"{base}/distgpu/{next(_numbers)}",
        {destination: level for destination, (_, level) in handlers.items()},
    )


def _added(item: pytest.Function) -> set[str]:
    """Fixtures that a hook put on the test, as opposed to those that another one needs."""
    definitions = (d for name in item.fixturenames for d in pytest_private.definitions(item, name))
    return set(item.fixturenames).difference(*(d.argnames for d in definitions))
