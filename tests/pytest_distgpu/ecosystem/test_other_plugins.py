"""Each plugin is the real one, and all are loaded together, as in a real project."""

import pytest

SOURCE = """
import asyncio, os, random, time
import pytest, pytest_asyncio, torch, torch.distributed as dist
from hypothesis import assume, given, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found

@pytest.mark.timeout(2)
def test_timeout(with_comms, rank):
    time.sleep(600 * rank)

@pytest.mark.flaky(reruns=2, only_rerun="KeyError")
def test_rerun(with_comms, rank):
    with open(f"attempts{rank}", "a+") as file:
        file.write("x")
        attempts = file.tell()
    dist.barrier()
    if rank and attempts < 3:
        raise KeyError(attempts)

@pytest.mark.flaky(reruns=2, only_rerun="KeyError")
def test_no_rerun(with_comms):
    raise ValueError

def test_randomly(with_comms):
    assert len(set(everyones(random.random()))) == 2

def test_mock(with_comms, mocker, session_mocker, rank):
    mocker.patch("os.getlogin", return_value=rank)
    assert everyones(os.getlogin()) == [0, 1]

@pytest_asyncio.fixture
async def awaited(rank):
    await asyncio.sleep(0)
    return rank

@pytest.mark.asyncio
async def test_asyncio(with_comms, awaited):
    assert everyones(awaited) == [0, 1]

@pytest.mark.asyncio
async def test_asyncio_fails(with_comms, rank):
    assert rank == 0

@settings(max_examples=20)
@given(st.lists(st.integers()), st.integers())
def test_same_examples(with_comms, xs, n):
    assert everyones((xs, n)) == [(xs, n)] * 2
    assume(with_comms.rank == 0 or n % 3)

@given(st.integers(0, 1000))
def test_shrinks(with_comms, n):
    assert everyones(n) == [n] * 2
    assert with_comms.rank == 0 or n < 10

@given(st.integers(0, 1000))
def test_fails_before_a_collective(with_comms, n):
    assert with_comms.rank == 0 or n < 10
    dist.barrier()

@pytest.mark.asyncio
@given(st.integers(0, 1000))
async def test_async_examples(with_comms, n):
    assert n < 10

@given(st.data())
def test_ranks_part(with_comms, data):
    for _ in range(1 + with_comms.rank):
        data.draw(st.integers())

class Machine(RuleBasedStateMachine):
    @rule()
    def step(self): pass

TestMachine = pytest.mark.world_size(2)(Machine.TestCase)
"""


@pytest.fixture(scope="module", params=["auto", "fresh"])
def run(make_suite, request):
    suite = make_suite(SOURCE)
    del suite.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    suite.env["PYTEST_PLUGINS"] = "suite_recorder"
    return suite.run(f"--distgpu-start={request.param}", "--timeout=120", "--strict-markers")


def test_statuses(run):
    passed = {name for name, status in run.statuses.items() if status == "passed"}
    assert passed == {
        "test_rerun",
        "test_randomly",
        "test_mock",
        "test_asyncio",
        "test_same_examples",
    }, run.output
    assert "8 failed, 5 passed" in run.output
    assert " 2 rerun" in run.output
    assert "start: fork" in run.output or "start: fresh (--distgpu-start=fresh)\n" in run.output


def test_the_timeout_plugins_limit_gives_our_report(run):
    assert run["test_timeout"].message.startswith("timed out after 2 s: rank 1 still running")


def test_hypothesis_shrinks_on_the_rank_at_fault(run):
    test = run["test_shrinks"]
    assert test.message.startswith("rank 1: AssertionError: assert (1 == 0 or 10 < 10)")
    assert "n=10," in test.text


def test_hypothesis_does_not_deadlock(run):
    test = run["test_fails_before_a_collective"]
    assert test.text.startswith("rank 1 failed")
    assert "assert (1 == 0 or" in test.message


def test_a_state_machine_is_refused(run):
    assert "draw a list of steps with @given" in run["TestMachine::runTest"].text


def test_an_async_hypothesis_test_runs(run):
    assert "assert 10 < 10" in run["test_async_examples"].message


def test_ranks_that_draw_different_values_are_refused(run):
    assert "the ranks drew different values" in run["test_ranks_part"].text
