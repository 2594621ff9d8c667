"""NCCL's watchdog, played by a function that prints its words and aborts the rank."""

import os
import resource
import sys
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, run

WORDS = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE, "
    "NumelIn=1, NumelOut=1, Timeout(ms)=2000) ran for 2041 milliseconds before timing out."
)


def abort(dumps=True):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(WORDS, *["frame #0: c10::Error::Error() + 0x96"] * 200, sep="\n", file=sys.stderr)
    if dumps:
        time.sleep(4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15000)) / 1000)
    os.abort()


def raise_it():
    raise dist.DistBackendError(WORDS)


def failure(body, size=2, **keywords):
    with pytest.raises(RankFailure) as raised:
        run(body, world_size=size, device="cpu", **keywords)
    return raised.value


@pytest.mark.parametrize("watchdog, check", [(abort, True), (raise_it, True), (abort, False)])
def test_the_rank_that_stayed_away_is_blamed(watchdog, check):
    def body(comms):
        dist.barrier()
        if comms.rank == 1:
            time.sleep(60)
        dist.all_reduce(torch.ones(1), async_op=True)
        watchdog()

    error = failure(body, check=check, timeout=50)
    call = "all_reduce at" if check else "a call"
    assert error.rank == 1
    assert str(error).startswith(f"rank 1 stayed away from {call}")
    assert "until NCCL's watchdog ended rank 0" in str(error)
    assert "time.sleep(60)" in str(error)


def test_a_failure_of_the_absent_rank_leads():
    def body(comms):
        dist.barrier()
        assert comms.rank == 0
        abort(dumps=False)  # the peers of a failed rank are soon stopped

    error = failure(body)
    assert str(error).startswith("rank 1: AssertionError: assert 1 == 0")
    assert "rank 0: waited until NCCL's watchdog ended it" in str(error)


def test_with_nobody_absent_the_abort_is_the_cause():
    assert "killed by SIGABRT" in str(failure(lambda comms: abort(), size=1))
