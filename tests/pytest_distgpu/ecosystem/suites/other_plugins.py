"""Distributed tests that use other plugins' marks and fixtures."""

import asyncio
import os
import random
import time

import pytest
import pytest_asyncio
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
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
    def step(self):
        pass


TestMachine = pytest.mark.world_size(2)(Machine.TestCase)
