"""`expect_crash=`: the named ranks must die, and the others must pass."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, run

DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "os._exit": lambda: os._exit(0),
    "sys.exit": lambda: sys.exit(3),
}


def lose_rank_1(comms, death="SIGKILL"):
    dist.barrier()
    if comms.rank == 1:
        DEATHS[death]()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1))
    return "survived"


def failure(body, **keywords):
    with pytest.raises(RankFailure) as raised:
        run(body, world_size=2, device="cpu", expect_crash=[1], **keywords)
    return raised.value


@pytest.mark.world_size(2, device="cpu", expect_crash=[1])
@pytest.mark.parametrize("death", DEATHS)
def test_a_marked_test_passes(with_comms, death):
    assert lose_rank_1(with_comms, death) == "survived"


def test_run_gives_none_for_the_dead():
    assert run(lose_rank_1, world_size=2, device="cpu", expect_crash=[1]) == ["survived", None]


def test_a_survivors_assertion_is_the_cause():
    def body(comms):
        assert lose_rank_1(comms, "sys.exit") == "recovered"

    error = failure(body)
    assert error.rank == 0
    assert "'survived' == 'recovered'" in str(error)
    assert "rank 1: exited with code 3 before the test ended, as expected" in str(error)


def test_a_survivor_that_does_not_handle_the_loss_fails():
    def body(comms):
        if comms.rank == 1:
            os._exit(1)
        dist.recv(torch.ones(1), 1)

    assert failure(body).rank == 0


def test_a_rank_that_does_not_die_fails():
    error = failure(lambda comms: None)
    assert error.rank == 1
    assert str(error).startswith("rank 1 finished, although expect_crash=[1]")


def test_an_exception_is_no_crash():
    def body(comms):
        assert comms.rank == 0

    assert "assert 1 == 0" in str(failure(body))


def test_another_ranks_death_is_a_fault():
    error = failure(lambda comms: os._exit(7), init=False)
    assert str(error).startswith("rank 0: exited with code 7")


def test_a_rank_that_we_had_to_kill_did_not_crash():
    error = failure(lambda comms: time.sleep(60 * comms.rank), timeout=0.5)
    assert str(error).startswith("timed out after 0.5 s")


@pytest.mark.parametrize(
    "ranks, words",
    [
        ([2], "expect_crash names rank 2, which a world of 2 does not have: use ranks from 0 to 1"),
        ([-1], "names rank -1"),
        (1, r"expect_crash is 1: use a list of ranks, such as expect_crash=\[1\]"),
        ([True], "use a list of ranks"),
        ("1", "use a list of ranks"),
    ],
)
def test_bad_ranks_are_refused(ranks, words):
    with pytest.raises(ValueError, match=words):
        run(print, world_size=2, expect_crash=ranks)
