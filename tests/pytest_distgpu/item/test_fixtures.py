"""Where fixtures run, and that pytest's own features work in ranks, on every start route."""

import functools
from collections import Counter
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"

ROUTES = [("auto", "prepend"), ("fresh", "importlib"), ("fresh", "append")]
STATUSES = {
    "test_effects[0]": "passed",
    "test_effects[1]": "passed",
    "test_carried": "passed",
    "test_wide[1]": "passed",
    "test_wide[2]": "passed",
    "test_asked_late": "passed",
    "test_unpicklable": "failed",
    "test_tmp_path": "passed",
    "test_pytests_own": "passed",
    "test_warning_as_error": "failed",
    "test_rewritten": "failed",
    "test_marked_by_a_hook": "xfailed",
    "test_seeds": "passed",
    "test_changes_surroundings": "passed",
    "test_has_surroundings": "passed",
    "test_own_group": "passed",
    "test_children": "passed",
    "test_reads_rank": "passed",
    "test_twin[on]": "passed",
    "test_twin[tw]": "passed",
}
TIMES_RUN = {
    "asked pytest": 1,
    "asked-teardown pytest": 1,
    "overridden pytest": 1,
    "server pytest": 1,
    "own rank": 4,
    "effect rank": 6,
}


@pytest.fixture(scope="module")
def launch(make_suite):
    """Runs the suite, once for each start route, import mode and further arguments."""

    @functools.cache
    def launch(start, mode, *args):
        # Only importlib lets two test modules have one name.
        names = ("test_twin", "test_twin") if mode == "importlib" else ("test_0", "test_1")
        twins = dict.fromkeys([f"one/{names[0]}.py", f"twö x/{names[1]}.py"], SUITES / "twin.py")
        suite = make_suite(SUITES / "fixtures").write(twins)
        return suite.run(f"--distgpu-start={start}", f"--import-mode={mode}", *args)

    return launch


@pytest.fixture(scope="module", params=ROUTES, ids="-".join)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def run(launch, route):
    return launch(*route)


@pytest.fixture(scope="module")
def times_run(run):
    return Counter((run.path / "log").read_text().splitlines())


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_a_parameter_drawn_at_collection_is_the_same_in_every_rank(run):
    (name,) = set(run.tests) - set(STATUSES)  # its id is random
    assert name.startswith("test_parameters[")
    assert run[name].status == "passed", run[name].text


def test_the_summary_names_the_route(run, route):
    start = {"auto": "fork", "fresh": "fresh (--distgpu-start=fresh)"}[route[0]]
    assert f"on cpu with gloo, start: {start}\n" in run.output


@pytest.mark.parametrize("event", TIMES_RUN)
def test_a_fixture_ran_where_it_should(times_run, event):
    assert times_run[event] == TIMES_RUN[event]


def test_no_fixture_ran_elsewhere(times_run):
    assert set(times_run) <= set(TIMES_RUN)


@pytest.mark.parametrize("word", ["'unpicklable'", "['lock']", "per_rank"])
def test_an_unpicklable_value_names_itself_and_the_way_out(run, word):
    assert word in run["test_unpicklable"].text


def test_asserts_are_rewritten(run):
    assert "At index 0 diff: 1 != 0" in run["test_rewritten"].text


def test_a_shared_fixture_that_asks_for_its_rank_is_pointed_out(run):
    assert "fixture 'shard' of 1 test uses RANK but ran in the pytest process" in run.output
    assert "'meant'" not in run.output


@pytest.mark.parametrize("other", ROUTES[1:], ids="-".join)
def test_seeds_repeat_on_every_route(launch, other):
    title = "Captured stdout rank 0 call"
    first, second = (launch(*route)["test_seeds"].sections[title] for route in (ROUTES[0], other))
    assert first == second


def test_spawn_gives_the_same(launch):
    run = launch("spawn", "prepend", "-k", "test_seeds or test_parameters")
    run.assert_all_passed(2)
    assert "start: spawn" in run.output
    assert run["test_seeds"].sections == launch(*ROUTES[0])["test_seeds"].sections
