"""One run under two real torchrun agents, looked at from many sides."""

import json
from xml.etree import ElementTree

import pytest

CONFTEST = """
import os
import pytest
from pytest_distgpu import once

NODE = int(os.environ["NODE"])

def log(event):
    with open("events", "a") as file:
        print(NODE, event, file=file)

def pytest_collection_modifyitems(items):
    if NODE:
        items.reverse()

@pytest.fixture(scope="module", autouse=True)
@once
def per_module(request):
    log(f"up {request.module.__name__}")
    yield
    log(f"down {request.module.__name__}")
"""

TESTS = """
import json, logging, os, signal, threading, time, warnings
import pytest, torch, torch.distributed as dist
from pytest_distgpu import once
from pytest_distgpu.testcase import DistributedTestCase

NODE = int(os.environ["NODE"])
NAMES = "NODE RANK LOCAL_RANK GROUP_RANK NODE_RANK LOCAL_WORLD_SIZE WORLD_SIZE GROUP_WORLD_SIZE"

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

@pytest.mark.world_size(1, 2, 3)
def test_places(with_comms):
    places = gathered([int(os.environ[name]) for name in NAMES.split()])
    if with_comms.rank == 0:
        print(json.dumps(places))

@pytest.mark.world_size(2)
@pytest.mark.parametrize("again", [0, 1])
def test_own_group(again):
    dist.init_process_group("gloo")
    x = torch.tensor([NODE + 1])
    dist.all_reduce(x)
    assert x.item() == 3
    dist.destroy_process_group()

class TestCase(DistributedTestCase):
    world_size = 2
    def test_case(self):
        assert self.process_group.size() == 2 and gathered(NODE) == [0, 1]

@pytest.fixture(scope="session")
def maker():
    return NODE, os.getpid()

@pytest.mark.world_size(4)
def test_per_machine(with_comms, tmp_path, maker, request):
    assert maker[0] == NODE and request.getfixturevalue("late") == NODE
    a, b, c, d = gathered((tmp_path, maker))
    assert a == b and c == d and a[0] != c[0] and a[1] != c[1]

@pytest.fixture(scope="session")
def late():
    return NODE

def test_plain():
    assert NODE == 0
    assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & set(os.environ)

def test_fails_remotely(with_comms):
    print("caf\\u00e9 from", NODE)
    logging.getLogger().warning("logged on %d", NODE)
    if NODE:
        warnings.warn("warned on node 1")
    assert [NODE] == [0]

def test_crashes_remotely(with_comms):
    if NODE:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()

def test_mismatch(with_comms):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if NODE else torch.float32))

@pytest.mark.world_size(2, timeout=0.5)
def test_hangs_remotely():
    def stuck():
        threading.Event().wait()
    if NODE:
        stuck()

def test_floods(with_comms):
    if NODE:
        print("x" * 12_000_000, "the end")

def test_debugger(with_comms):
    if NODE:
        breakpoint()

@pytest.fixture(scope="session")
def missing():
    if NODE:
        print("looked everywhere")
        raise FileNotFoundError("no data here")

def test_setup_error(with_comms, missing): pass

@pytest.mark.skipif(NODE == 1, reason="no such device")
def test_skipped_there(with_comms): pass

@pytest.fixture(scope="session")
def lock():
    return threading.Lock() if NODE else None

def test_unpicklable(with_comms, lock): pass

@pytest.mark.world_size(2 + NODE)
def test_other_size(): pass

@pytest.fixture
@once
def untidy():
    yield
    assert not NODE, "left a mess"

def test_teardown_error(with_comms, untidy): pass

@pytest.mark.flaky(reruns=1)
def test_rerun(with_comms):
    with open(f"tries{NODE}", "a") as file:
        file.write("x")
    dist.barrier()
    assert os.path.getsize(f"tries{NODE}") == 2

def test_last_is_local(): pass
"""

SECOND = """
import os, pytest

@pytest.fixture(scope="module")
def untidy():
    yield
    assert os.environ["NODE"] == "0", "left a module's mess"

def test_second_module(with_comms, untidy):
    if os.environ["NODE"] == "1":
        print("only on node 1")

def test_second_ends_locally(): pass
"""


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite({"conftest.py": CONFTEST, "test_it.py": TESTS, "test_second.py": SECOND})


@pytest.fixture(scope="module")
def runs(suite, run_nodes):
    files = ("--junitxml=report.xml", "--log-file=log", "--basetemp=base")
    coverage = ("-p", "pytest_cov", "--cov=.", "--cov-report=json")
    return run_nodes(suite, *files, *coverage, "-p", "pytest_rerunfailures")


@pytest.fixture(scope="module")
def leader(runs):
    return runs[0]


@pytest.fixture(scope="module")
def node_1(machines):
    return f"node 1 ({machines[1].host})"


def test_outcomes(leader):
    assert {name: status for name, status in leader.statuses.items() if status != "passed"} == {
        "test_fails_remotely": "failed",
        "test_crashes_remotely": "failed",
        "test_mismatch": "failed",
        "test_hangs_remotely": "failed",
        "test_debugger": "failed",
        "test_setup_error": "error in setup",
        "test_skipped_there": "skipped",
        "test_unpicklable": "failed",
        "test_other_size": "failed",
        "test_teardown_error": "error in teardown",
        "test_second_ends_locally": "error in teardown",
    }, leader.output
    assert len(leader.statuses) == 23


@pytest.mark.parametrize(
    "size, places",
    [
        (1, [[0, 0, 0, 0, 0, 1, 1, 1]]),
        (2, [[0, 0, 0, 0, 0, 1, 2, 2], [1, 1, 0, 1, 1, 1, 2, 2]]),
        (3, [[0, 0, 0, 0, 0, 2, 3, 2], [0, 1, 1, 0, 0, 2, 3, 2], [1, 2, 0, 1, 1, 1, 3, 2]]),
    ],
)
def test_ranks_get_torchruns_variables(leader, size, places):
    printed = leader[f"test_places[ws{size}]"].sections["Captured stdout rank 0 call"]
    assert json.loads(printed) == places


@pytest.mark.parametrize(
    "test, says",
    [
        ("test_fails_remotely", ["rank 1 failed", "assert [1] == [0]", "At index 0 diff"]),
        ("test_crashes_remotely", ["rank 1: killed by SIGSEGV", "test_it.py"]),
        ("test_mismatch", ["int32", "float32"]),
        ("test_hangs_remotely", ["timed out after 0.5 s", "rank 1 still running", "stuck"]),
        ("test_debugger", ["the debugger needs pytest's terminal"]),
    ],
)
def test_a_remote_rank_is_reported_like_a_local_one(leader, test, says):
    assert [words for words in says if words not in leader[test].text] == [], leader[test].text


@pytest.mark.parametrize(
    "test, says",
    [
        ("test_setup_error", ["FileNotFoundError: no data here", "looked everywhere"]),
        ("test_skipped_there", ["no such device"]),
        ("test_unpicklable", ["fixture 'lock'", "per_rank"]),
        ("test_other_size", ["its world size is 3, and node 0's 2"]),
        ("test_teardown_error", ["left a mess"]),
        ("test_second_ends_locally", ["left a module's mess"]),
    ],
)
def test_trouble_in_a_followers_pytest_names_the_node(leader, node_1, test, says):
    text = leader[test].text
    assert [words for words in (node_1, *says) if words not in text] == [], text


def test_output_logs_and_warnings_cross(leader, suite):
    sections = leader["test_fails_remotely"].sections
    assert sections["Captured stdout rank 1 call"] == "café from 1\n"
    assert "logged on 1" in sections["Captured log rank 1 call"]
    assert "UserWarning: warned on node 1" in leader.output
    log = (suite.path / "log").read_text()
    assert (log.count("logged on 0"), log.count("logged on 1")) == (1, 1)


def test_output_above_the_stores_limit_crosses(leader):
    assert leader["test_floods"].sections["Captured stdout rank 1 call"].endswith("x the end\n")


def test_fixtures_end_with_their_scope_on_every_node(leader, suite):
    assert (suite.path / "events").read_text().splitlines() == [
        *("0 up test_it", "1 up test_it", "1 down test_it", "0 down test_it"),
        *("0 up test_second", "1 up test_second", "1 down test_second", "0 down test_second"),
    ]


def test_only_node_0_reports(runs, suite, machines):
    leader, follower = runs
    assert "spanned 2 nodes" in leader.output and "start: fork" in leader.output
    assert "test_" not in follower.output and "=== test session" not in follower.output
    assert f"tests; the report is on node 0 ({machines[0].host})" in follower.output
    assert (leader.code, follower.code) == (1, 1)
    junit = ElementTree.parse(suite.path / "report.xml").find("testsuite")
    assert (junit.get("failures"), junit.get("errors")) == ("7", "3")
    assert len(json.loads((suite.path / ".pytest_cache/v/cache/lastfailed").read_text())) == 10


def test_coverage_includes_remote_ranks(leader, suite):
    files = json.loads((suite.path / "coverage.json").read_text())["files"]
    line = SECOND.splitlines().index('        print("only on node 1")') + 1
    assert line in files["test_second.py"]["executed_lines"]


def test_a_suite_written_for_torchrun(make_suite, run_nodes):
    suite = make_suite("""
        import os, pytest, torch, torch.distributed as dist

        @pytest.fixture(scope="session", autouse=True)
        def group():
            dist.init_process_group("gloo")

        def test_nodes():
            x = torch.tensor([int(os.environ["NODE"])])
            dist.all_reduce(x)
            assert (dist.get_world_size(), x.item()) == (4, 2)
    """)
    leader, follower = run_nodes(suite, "--distgpu-unmarked=4", torchrun=False)
    leader.assert_all_passed(1)
    assert follower.code == 0
