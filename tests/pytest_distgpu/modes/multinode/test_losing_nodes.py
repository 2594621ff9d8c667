"""A node dies or freezes: its test fails, naming it, and every other node ends."""

import os
import signal
from pathlib import Path

import psutil
import pytest

SUITES = Path(__file__).parent / "suites"


@pytest.fixture
def lose(make_suite, run_nodes):
    def run(victim, how, patience=30, **options):
        suite = make_suite(SUITES / "loses_a_node.py")
        env = {"VICTIM": victim, "HOW": how, "DISTGPU_NODE_TIMEOUT": patience}
        runs = run_nodes(suite, env=env, **options)
        ranks = map(int, (suite.path / "ranks").read_text().split())
        assert not [pid for pid in ranks if survives(pid)]
        return suite, *runs

    return run


def survives(pid):
    try:
        psutil.Process(pid).wait(30)
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass
    return False


def test_killed_follower(lose, machines):
    suite, leader, follower = lose(1, "SIGKILL", patience=3)
    assert leader.statuses == {"test_before": "passed", "test_loses": "failed"}, leader.output
    loss = f"node 1 ({machines[1].host}) was lost: it was silent for 3 s"
    assert leader["test_loses"].message.startswith(f"rank 1: {loss}")
    assert f"! {loss}" in leader.output
    assert (leader.code, follower.code) == (1, 1)
    assert (suite.path / "torn-down-0").exists()


def test_frozen_follower_learns_of_its_loss_when_it_thaws(lose, machines):
    def thaw(processes):
        processes[0].wait(300)
        os.kill(processes[1].pid, signal.SIGCONT)

    _, leader, follower = lose(1, "SIGSTOP", patience=3, torchrun=False, meanwhile=thaw)
    assert leader.statuses == {"test_before": "passed", "test_loses": "failed"}, leader.output
    assert f"node 1 ({machines[1].host}) was lost: it was silent" in leader["test_loses"].message
    assert (leader.code, follower.code) == (1, 1)
    assert "was lost" in follower.output


def test_terminated_follower_says_goodbye(lose, machines):
    suite, leader, follower = lose(1, "SIGTERM", patience=300, torchrun=False)
    assert leader.statuses == {"test_before": "passed", "test_loses": "failed"}, leader.output
    message = leader["test_loses"].message
    assert f"node 1 ({machines[1].host}) was lost" in message and "SIGTERM" in message
    assert (leader.code, follower.code) == (1, 2)
    assert (suite.path / "torn-down-1").exists()


def test_killed_leader(lose, machines):
    suite, _, follower = lose(0, "SIGKILL", patience=300, torchrun=False)
    assert f"node 0 ({machines[0].host}) was lost: the connection" in follower.output
    assert "The last test here was test_it.py::test_loses" in follower.output
    assert follower.code == 1
    assert (suite.path / "torn-down-1").exists()


def test_frozen_leader_frees_a_follower_that_is_stuck_in_a_fixture(make_suite, run_nodes):
    suite = make_suite(SUITES / "freezes_leader.py")

    def end_leader(processes):
        processes[1].wait(300)
        processes[0].kill()

    env = {"DISTGPU_NODE_TIMEOUT": 3}
    _, follower = run_nodes(suite, torchrun=False, env=env, meanwhile=end_leader)
    assert "was lost: it was silent for 3 s" in follower.output
    assert follower.code == 1
