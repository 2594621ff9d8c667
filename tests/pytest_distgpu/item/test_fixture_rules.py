"""`FixtureRules`, on definitions that are written by hand."""

import types

import pytest

from pytest_distgpu import once, per_rank
from pytest_distgpu._core.policy import Policy
from pytest_distgpu._core.settings import Settings
from pytest_distgpu._item.fixture_rules import FixtureRules


def fixture(name, scope="module", needs=(), place=None, module="conftest"):
    def function():
        pass

    function.__module__ = module
    function = place(function) if place else function
    return types.SimpleNamespace(argname=name, scope=scope, argnames=needs, func=function)


def rules(*definitions, for_effects=(), policy=None, **settings):
    def look_up(name):
        return [definition for definition in definitions if definition.argname == name]

    return FixtureRules(look_up, for_effects, Settings(**settings), policy or Policy())


RANK = fixture("rank", "session", place=per_rank)
TMP_PATH = fixture("tmp_path", "function", module="_pytest.tmpdir")
EVERYWHERE = Policy(all_fixtures_per_rank=True)
RUNS_ONCE = {
    "wide": rules(fixture("it")),
    "told to": rules(fixture("it", "function", place=once)),
    "told to, under any policy": rules(fixture("it", place=once), policy=EVERYWHERE),
    "the ini option outranks the code": rules(fixture("it", place=per_rank), once=("it",)),
}
RUNS_IN_RANKS = {
    "narrow": rules(fixture("it", "function")),
    "told to": rules(fixture("it", place=per_rank)),
    "by the ini option": rules(fixture("it"), per_rank=("it",)),
    "by policy": rules(fixture("it"), policy=EVERYWHERE),
    "used for its effects": rules(fixture("it"), for_effects=["it"]),
    "bound to its process": rules(fixture("it", module="pytest_mock.plugin")),
    "needs a rank": rules(RANK, fixture("base", needs=["rank"]), fixture("it", needs=["base"])),
    "overrides one that does": rules(fixture("it", place=per_rank), fixture("it", needs=["it"])),
}


@pytest.mark.parametrize("case", RUNS_ONCE)
def test_runs_once(case):
    assert RUNS_ONCE[case].runs_once(("it", 0))


@pytest.mark.parametrize("case", RUNS_IN_RANKS)
def test_runs_in_ranks(case):
    assert not RUNS_IN_RANKS[case].runs_once(("it", 0))


@pytest.mark.parametrize(
    "options, shared",
    [({}, True), ({"tmp_path": "per_rank"}, False), ({"policy": EVERYWHERE}, False)],
)
def test_tmp_path(options, shared):
    assert rules(TMP_PATH, **options).runs_once(("tmp_path", 0)) == shared


def test_once_cannot_need_a_rank():
    with pytest.raises(ValueError, match="'it' is to run once, but needs 'rank'"):
        rules(RANK, fixture("it", needs=["rank"], place=once)).runs_once(("it", 0))


def test_only_the_values_that_ranks_take_are_sent():
    found = rules(
        fixture("server", place=once),
        fixture("raw"),
        fixture("data", needs=["raw"]),
        fixture("batch", "function", needs=["data"]),
    )
    in_ranks, shared = found.split(["server", "batch"], asked=["batch"])
    assert (in_ranks, shared) == ({"batch", "data"}, {("server", 0): False, ("data", 0): True})


def test_fixtures_that_need_each_other_are_left_to_pytest():
    found = rules(fixture("a", "function", needs=["b"]), fixture("b", "function", needs=["a"]))
    assert found.split(["a"], ["a"]) == ({"a", "b"}, {})
