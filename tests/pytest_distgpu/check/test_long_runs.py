"""Memory does not grow with the number of calls, and the last one is still checked."""

import tracemalloc

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run
from pytest_distgpu._check import call_log
from pytest_distgpu._check.ledger import Ledger
from pytest_distgpu._check.log_format import Call, encode


def test_a_mismatch_after_7500_collectives(failure):
    def body(comms):
        # The early calls fill this, and the 2000 entries of torch's flight recorder.
        call_log._KNOWN_CALLS = 128

        # Empty tensors spare the network's time. Each new shape is a new call for the log.
        def calls(numbers):
            for number in numbers:
                x = torch.empty(0, number // 2)
                work = comms.group.allreduce([x])
                if number % 100 == 99:
                    work.wait()
            return psutil.Process().memory_info().rss

        early, late = calls(range(2500)), calls(range(2500, 7500))
        print("grew by", late - early)
        dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][comms.rank])

    run(lambda comms: None, world_size=2, device="cpu")  # a first launch loads the launcher
    before = psutil.Process().memory_info().rss
    report = failure(body, timeout=600)
    assert report.summary.endswith("SUM on rank 0 against MAX on rank 1")
    assert "Call 7501 of" in report
    growth = [int(line.split()[-1]) for line in report.splitlines() if "grew by" in line]
    assert len(growth) == 2
    assert max(growth) < 150 * 5000
    assert psutil.Process().memory_info().rss - before < 1500 * 7500


def message(number, rank):
    return Call("g", (0, 1), ["send", "recv"][rank], "int8", ((1,),), peer=1 - rank, tag=number)


@pytest.mark.parametrize(
    "call",
    [
        lambda number, rank: Call("g", (0, 1), "all_reduce", "int8", ((number,),)),
        lambda number, rank: Call(f"g{number}", (0, 1), "barrier"),
        message,
        lambda number, rank: (
            message(number, rank)
            if rank == 0
            else Call("g", (0, 1), "recv", "int8", ((1,),), tag=number)
        ),
    ],
    ids=["shapes", "groups", "tags", "tags from any source"],
)
def test_the_ledger_forgets_calls_that_never_repeat(call, monkeypatch):
    monkeypatch.setattr("pytest_distgpu._check.ledger._IDLE_SEQUENCES", 128)
    ledger = Ledger()

    def peak(numbers):
        tracemalloc.reset_peak()
        for number in numbers:
            for rank in (0, 1):
                ledger.feed(rank, f"=0 {encode(call(number, rank))}\n0")
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert peak(range(400)) * 1.2 > peak(range(400, 1100))
    finally:
        tracemalloc.stop()
    assert ledger.positions == {0: 1100, 1: 1100}
    assert ledger.is_settled
