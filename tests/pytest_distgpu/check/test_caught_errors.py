"""An error that all ranks catch alike excuses its own call, and no other."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu._check.ledger import Ledger
from pytest_distgpu._check.log_format import Call, encode

PROBES = {
    "raised by the wait": lambda rank: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND),
    "by the call": lambda rank: dist.broadcast(torch.ones(1), group_src=9),
    "by an async wait": lambda rank: dist.all_reduce(
        torch.ones(1), dist.ReduceOp.BAND, async_op=True
    ).wait(),
    "by two sends": lambda rank: dist.isend(torch.ones(2, 2).T, 1 - rank),
}


@pytest.mark.parametrize("probe", PROBES)
def test_a_mismatch_after_a_probe_is_named(failure, probe):
    def body(comms):
        with pytest.raises((RuntimeError, ValueError)):
            PROBES[probe](comms.rank)
        dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][comms.rank]))

    assert failure(body, strict=True).summary.startswith("collective mismatch in the dtype")


def test_a_hang_after_a_probe_is_named(failure):
    def body(comms):
        with pytest.raises(RuntimeError):
            PROBES["raised by the wait"](comms.rank)
        dist.recv(torch.ones(1), 1 - comms.rank)

    assert failure(body).summary.startswith("deadlock: rank 0 waits in recv")


def ledger_of(*logs):
    ledger = Ledger()
    for rank, log in enumerate(logs):
        for line in log:
            if isinstance(line, int):
                line = f"=0 {encode(Call('g', (0, 1, 2), 'all_reduce', shapes=((line,),)))}\n0"
            ledger.feed(rank, line)
    return ledger


def test_a_mismatch_that_all_caught_does_not_hide_the_next():
    ledger = ledger_of([2, "^1", 5, 6], [3, "^1", 5, 7], [2, "^1", 5, 6])
    assert ledger.mismatch(errors_were_caught=True).number == 3
    assert ledger.unchecked == []


def test_after_an_error_of_some_ranks_the_summary_says_what_went_unchecked():
    ledger = ledger_of([2, "^1", 5], [2, "^1", 6], [2, 5])
    assert ledger.mismatch(errors_were_caught=True) is None
    assert "only some ranks met an error" in ledger.unchecked[0]
