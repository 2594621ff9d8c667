"""Where fixtures run, and that pytest's own features work in ranks, on every start route."""

from collections import Counter

import pytest

CONFTEST = """
import os, threading, pytest
from dataclasses import dataclass
from pytest_distgpu import once, per_rank

def log(name):
    with open(os.path.join(os.path.dirname(__file__), "log"), "a") as file:
        print(name, "rank" if "RANK" in os.environ else "pytest", file=file)

@dataclass
class Data:
    pid: int

@pytest.fixture(scope="session")
def record():
    return log

@pytest.fixture(scope="session")
def asked():
    log("asked")
    yield Data(os.getpid())
    log("asked-teardown")

@pytest.fixture(scope="session")
@per_rank
def own():
    log("own")
    return threading.Lock()

@pytest.fixture(scope="session")
def by_ini():
    return threading.Lock()

@pytest.fixture(scope="session")
def unpicklable():
    return {"lock": threading.Lock()}

@pytest.fixture(scope="session")
def mesh(with_comms):
    return with_comms.rank

@pytest.fixture(scope="session")
def on_mesh(mesh):
    return mesh

@pytest.fixture(scope="session")
def overridden():
    log("overridden")
    return 1

def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_marked_by_a_hook":
            item.add_marker(pytest.mark.xfail(strict=True, raises=KeyError))
"""

EFFECTS = """
import os, pytest
from pytest_distgpu import once

pytestmark = pytest.mark.world_size(2)
SEEN = []

def setup_module():
    SEEN.append("setup_module")

@pytest.fixture(scope="module", autouse=True)
def effect(record):
    record("effect")
    SEEN.append("effect")

@pytest.fixture(scope="module")
def used():
    SEEN.append("used")

@pytest.fixture(scope="module", autouse=True)
@once
def server(record):
    record("server")
    os.environ["SERVER"] = "up"
    return (x for x in [])  # nobody asks for it, so it need not be pickled

@pytest.mark.usefixtures("used")
@pytest.mark.parametrize("again", [0, 1])
def test_effects(again):
    assert sorted(SEEN) == ["effect", "setup_module", "used"]
    assert os.environ["SERVER"] == "up"
"""

SOURCE = """
import enum, logging, os, random, sys, warnings
import pytest, torch, torch.distributed as dist

class Colour(enum.Enum):
    RED = 1

SENTINEL = object()

def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found

@pytest.fixture
def overridden(overridden):
    return overridden + 1

@pytest.fixture(scope="module", params=[1, 2])
def varied(request):
    return request.param, Colour.RED

def test_wide(with_comms, asked, own, by_ini, on_mesh, overridden, varied, request):
    assert asked.pid != os.getpid()
    assert on_mesh == with_comms.rank
    assert overridden == 2
    assert varied == (request.node.callspec.params["varied"], Colour.RED)

def test_asked_late(with_comms, request):
    assert request.getfixturevalue("asked").pid != os.getpid()

def test_unpicklable(with_comms, unpicklable):
    pass

def test_tmp_path(with_comms, tmp_path, tmp_path_factory):
    assert len(set(everyones(tmp_path))) == 1
    assert len(set(everyones(tmp_path_factory.mktemp("same", numbered=False)))) == 2

def test_pytests_own(with_comms, monkeypatch, caplog, capsys, recwarn, pytestconfig):
    monkeypatch.setenv("PATCHED", "1")
    logging.warning("logged")
    print("printed")
    warnings.warn("warned")
    with pytest.raises(KeyError):
        {}[0]
    assert (caplog.messages, capsys.readouterr().out) == (["logged"], "printed\\n")
    assert str(recwarn.pop().message) == "warned"

@pytest.mark.filterwarnings("error")
def test_warning_as_error(with_comms):
    warnings.warn("fatal")

def test_rewritten(with_comms, rank):
    assert [rank, 5] == [0, 5]

def test_marked_by_a_hook(with_comms):
    raise KeyError

@pytest.mark.parametrize("drawn", [os.urandom(8).hex()])
@pytest.mark.parametrize("function, same", [(lambda: 3, SENTINEL)], ids=["lambda"])
def test_parameters(with_comms, drawn, function, same, request):
    assert everyones(drawn) == [drawn] * 2
    assert drawn in request.node.name
    assert (function(), same) == (3, SENTINEL)

def test_seeds(with_comms, rank):
    import numpy
    drawn = everyones((random.random(), torch.rand(1).item(), numpy.random.rand()))
    assert all(a != b for a, b in zip(*drawn))
    print(drawn)

def test_changes_surroundings(tmp_path):
    os.environ["LATE"] = str(tmp_path)
    os.chdir(tmp_path)
    sys.path.append("late")

def test_has_surroundings(with_comms):
    assert os.getcwd() == os.environ["LATE"]
    assert "late" in sys.path
    assert "PATCHED" not in os.environ

@pytest.mark.world_size(3)
def test_own_group(rank, world_size):
    dist.init_process_group("gloo")
    assert (dist.get_rank(), dist.get_world_size()) == (rank, 3) == (rank, world_size)
    assert [os.environ[name] for name in ("LOCAL_RANK", "NODE_RANK")] == [str(rank), "0"]
    dist.destroy_process_group()

@pytest.mark.world_size(1)
def test_children():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
"""

TWIN = """
import pytest

class Value:
    where = {!r}

@pytest.fixture(scope="module")
def value():
    return Value()

def test_{}(with_comms, value):
    assert isinstance(value, Value)
    assert value.where in __file__
"""


def launch(make_suite, start, mode, *args):
    twins = {
        f"{folder}/{'test_twin' if mode == 'importlib' else f'test_{index}'}.py": TWIN.format(
            folder, f"twin{index}"
        )
        for index, folder in enumerate(["one", "twö x"])
    }
    files = {"conftest.py": CONFTEST, "test_effects.py": EFFECTS, "test_it.py": SOURCE, **twins}
    suite = make_suite({**files, "pytest.ini": "[pytest]\ndistgpu_per_rank = by_ini"})
    return suite, suite.run(f"--distgpu-start={start}", f"--import-mode={mode}", *args)


ROUTES = [("auto", "prepend"), ("fresh", "importlib"), ("fresh", "append")]


@pytest.fixture(scope="module")
def runs(make_suite):
    return {route: launch(make_suite, *route) for route in ROUTES}


@pytest.fixture(params=ROUTES, ids="-".join)
def route(request):
    return request.param


def test_outcomes(runs, route):
    _, run = runs[route]
    assert {name: status for name, status in run.statuses.items() if status != "passed"} == {
        "test_unpicklable": "failed",
        "test_warning_as_error": "failed",
        "test_rewritten": "failed",
        "test_marked_by_a_hook": "xfailed",
    }, run.output
    assert len(run.tests) == 19
    start = {"auto": "fork", "fresh": "fresh (--distgpu-start=fresh)"}[route[0]]
    assert f"on cpu with gloo, start: {start}\n" in run.output


def test_each_fixture_ran_where_it_should(runs, route):
    suite, _ = runs[route]
    assert Counter((suite.path / "log").read_text().splitlines()) == {
        "asked pytest": 1,
        "asked-teardown pytest": 1,
        "overridden pytest": 1,
        "server pytest": 1,
        "own rank": 4,
        "effect rank": 4,
    }


def test_an_unpicklable_value_names_itself_and_the_way_out(runs, route):
    text = runs[route][1]["test_unpicklable"].text
    assert all(word in text for word in ("'unpicklable'", "['lock']", "per_rank"))


def test_asserts_are_rewritten(runs, route):
    assert "At index 0 diff: 1 != 0" in runs[route][1]["test_rewritten"].text


def test_seeds_repeat_on_every_route(runs):
    drawn = {run["test_seeds"].sections["Captured stdout rank 0 call"] for _, run in runs.values()}
    assert len(drawn) == 1


def test_spawn_gives_the_same(make_suite, runs):
    _, run = launch(make_suite, "spawn", "prepend", "-k", "test_seeds or test_parameters")
    run.assert_all_passed(2)
    assert "start: spawn" in run.output
    assert run["test_seeds"].sections == runs[ROUTES[0]][1]["test_seeds"].sections


def test_a_shared_fixture_that_asks_for_its_rank_is_pointed_out(make_suite):
    run = make_suite("""
        import os, pytest
        from pytest_distgpu import once

        @pytest.fixture(scope="module")
        def shard():
            return os.environ.get("RANK")

        @pytest.fixture(scope="module")
        @once
        def meant():
            return os.environ.get("RANK")

        def test(with_comms, shard, meant):
            assert shard is None
    """).run()
    run.assert_all_passed(1)
    assert "fixture 'shard' of 1 test uses RANK but ran in the pytest process" in run.output
    assert "'meant'" not in run.output
