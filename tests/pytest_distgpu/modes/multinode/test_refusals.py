"""Runs that cannot work end before any test, saying why."""

from pathlib import Path

import pytest

from pytest_distgpu._modes.multinode.cluster.agreement import objections
from pytest_distgpu._modes.multinode.cluster.messages import Machine, NodeHello

SUITES = Path(__file__).parent / "suites"

TORCHRUN = {
    "GROUP_RANK": "0",
    "GROUP_WORLD_SIZE": "1",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


@pytest.mark.parametrize(
    "args, env, says",
    [
        ((), {}, "needs torchrun, but GROUP_RANK is not set. On each machine, run: torchrun"),
        ((), {**TORCHRUN, "WORLD_SIZE": "8"}, "started 8 on 1: use --nproc-per-node=1"),
        ((), {**TORCHRUN, "DISTGPU_NODE_TIMEOUT": "soon"}, "DISTGPU_NODE_TIMEOUT is 'soon'"),
        (("-p", "xdist", "-n", "2"), TORCHRUN, "one test at a time: use -n 0"),
        (("--distgpu-reuse",), TORCHRUN, "drop --distgpu-reuse"),
    ],
)
def test_misuse(make_suite, args, env, says):
    run = make_suite("def test_it(): pass").run("--distgpu-multinode", *args, env=env)
    assert (run.code, run.reports) == (pytest.ExitCode.USAGE_ERROR, [])
    assert says in run.output


def test_help_needs_no_torchrun(make_suite):
    run = make_suite({"pytest.ini": "[pytest]\ndistgpu_multinode = true"}).run("--help")
    assert run.code == 0 and "--distgpu-multinode" in run.output


def test_nodes_that_collected_different_tests(make_suite, run_nodes, machines):
    suite = make_suite(SUITES / "different")
    for run in run_nodes(suite, torchrun=False):
        assert (run.code, run.reports) == (pytest.ExitCode.USAGE_ERROR, []), run.output
        assert (
            f"node 0 ({machines[0].host}) and node 1 ({machines[1].host}) differ "
            "(- node 0, + the other):\n"
            "- test_it.py::test_it[of0]\n"
            "- test_needy.py::test_needy\n"
            "+ test_it.py::test_it[of1]\n"
            "+ error collecting test_needy.py:\n"
        ) in run.output
        assert "No module named 'only_on_node_0'" in run.output


@pytest.mark.parametrize("broken", [0, 1])
def test_a_node_that_cannot_start_says_so_at_once(make_suite, run_nodes, broken):
    conftest = f"""
        import os
        if os.environ["NODE"] == "{broken}":
            import only_on_the_other_node
    """
    suite = make_suite({"conftest.py": conftest, "test_it.py": "def test_it(): pass"})
    runs = run_nodes(suite, torchrun=False)
    assert "its pytest did not start: ModuleNotFoundError" in runs[1 - broken].output
    for run in runs:
        assert (run.code, run.reports) == (pytest.ExitCode.USAGE_ERROR, []), run.output
        assert "No module named 'only_on_the_other_node'" in run.output


def hello(host, tests=("a", "b"), gpus=(), timeout="None"):
    machine = Machine(host, "192.0.2.1", gpus, ("gloo",), False)
    return NodeHello(machine, (("distgpu_timeout", timeout),), tuple(tests), ())


def test_order_is_no_difference():
    assert objections([hello("x"), hello("y", ["b", "a"])]) == []


def test_nodes_that_differ_alike_are_named_together():
    found = objections([hello("w"), hello("x", ["a"]), hello("y"), hello("z", ["a"])])
    assert found[0] == "node 0 (w) and node 1 (x), node 3 (z) differ (- node 0, + the other):\n- b"


def test_a_long_difference_is_cut():
    lines = objections([hello("x", []), hello("y", map(str, range(1000)))])[0].splitlines()
    assert (len(lines), lines[-1]) == (22, "+ and 980 more")


def test_settings_must_agree():
    found = objections([hello("x"), hello("y", timeout="5.0")])
    assert found[0].endswith("\n- distgpu_timeout = None\n+ distgpu_timeout = 5.0")


def test_with_last_failed_a_follower_may_have_more_tests_but_not_fewer():
    assert objections([hello("x", ["a"]), hello("y")], leader_selects=True) == []
    assert objections([hello("x"), hello("y", ["a"])], leader_selects=True)[0].endswith("- b")


def test_two_nodes_on_one_gpu_would_wait_for_each_other():
    assert objections([hello("x", gpus=("0",)), hello("y", gpus=("0",))]) == []
    (found,) = objections([hello("x", gpus=("0", "1")), hello("x", gpus=("1",))])
    assert found.startswith("node 0 (x) and node 1 (x) both see GPU 1")
