"""Calls that must pair up and do not."""

import re
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FLOAT_AND_INT = "float32 on rank 0 against int32 on rank 1"


def typed(rank, *shape):
    return torch.ones(*shape, dtype=torch.int32 if rank == 1 else torch.float32)


def dtypes(comms):
    dist.barrier()
    dist.broadcast(torch.ones(5), 2)
    if comms.rank == 1:
        dist.all_reduce(torch.ones(2, dtype=torch.int32))
    else:
        dist.all_reduce(torch.ones(2))


def test_the_report_merges_ranks_and_gives_lines_and_history(failure, line_of):
    report = failure(dtypes, world_size=3)
    assert report.summary == (
        "collective mismatch in the dtype of all_reduce: "
        "float32 on ranks 0, 2 against int32 on rank 1"
    )
    assert report.rank == 1
    rows = [
        re.sub(r" {2,}(\S+(?=:\d+$))?", " | ", line.strip()) for line in report.splitlines()[1:8]
    ]
    assert rows == [
        "Call 3 of the group of ranks 0-2 does not match:",
        "call | dtype | where",
        f"ranks 0, 2 | all_reduce(float32[2], SUM) | float32 | {line_of(dtypes, 'ones(2))')}",
        f"rank 1 | all_reduce(int32[2], SUM) | int32 | {line_of(dtypes, 'int32')}",
        "Last calls that agreed:",
        f"barrier() | {line_of(dtypes, 'barrier')}",
        f"broadcast(float32[5], root=2) | {line_of(dtypes, 'broadcast')}",
    ]


def reduce_ops(rank):
    dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])


def transposed(rank):
    dist.all_reduce(torch.ones([(2, 3), (3, 2)][rank]))


def ops(rank):
    dist.broadcast(torch.ones(2), 0) if rank else dist.all_reduce(torch.ones(2))


def roots(rank):
    dist.broadcast(torch.ones(2), rank)


def split_sizes(rank):
    dist.all_to_all_single(torch.empty(4), torch.ones(4), [2, 2], [[2, 2], [1, 3]][rank])


def exchanged_dtypes(rank):
    dist.all_to_all_single(typed(rank, 2), typed(rank, 2))


def gathered(rank):
    dist.all_gather([typed(rank, 2), typed(rank, 2)], typed(rank, 2))


def scattered(rank):
    dist.scatter(typed(rank, 2), None if rank else [torch.ones(2), torch.ones(2)])


def message_dtype(rank):
    dist.recv(typed(rank, 2), 0) if rank else dist.send(typed(rank, 2), 1)


def short_message(rank):
    dist.recv(torch.ones(8), 0) if rank else dist.send(torch.ones(4), 1)


def transposed_message(rank):
    dist.recv(torch.ones(3, 2), 0) if rank else dist.send(torch.ones(2, 3), 1)


def any_source(rank):
    dist.recv(typed(rank, 2)) if rank else dist.send(typed(rank, 2), 1)


def asynchronous(rank):
    works = [dist.all_reduce(x, async_op=True) for x in (torch.ones(2), typed(rank, 2))]
    for work in works:
        work.wait()


def functional(rank):
    funcol.all_reduce(torch.ones(2), ["sum", "max"][rank], dist.group.WORLD).wait()


def coalesced(rank):
    tensors = [torch.ones(2), torch.ones([(2, 3), (3, 2)][rank])]
    for result in funcol.all_reduce_coalesced(tensors, "sum", dist.group.WORLD):
        result.wait()


CASES = {
    reduce_ops: "the reduce op of all_reduce: SUM on rank 0 against MAX on rank 1",
    transposed: "the shape of all_reduce: [2, 3] on rank 0 against [3, 2] on rank 1",
    ops: "the op: all_reduce on rank 0 against broadcast on rank 1",
    roots: "the root of broadcast: 0 on rank 0 against 1 on rank 1",
    split_sizes: "the split sizes of all_to_all_single: sends [2, 2], expects [2, 2] on rank 0 "
    "against sends [1, 3], expects [2, 2] on rank 1",
    exchanged_dtypes: f"the dtype of all_to_all_single: {FLOAT_AND_INT}",
    gathered: f"the dtype of all_gather: {FLOAT_AND_INT}",
    scattered: f"the dtype of scatter: {FLOAT_AND_INT}",
    message_dtype: f"the dtype of send and recv: {FLOAT_AND_INT}",
    short_message: "the shape of send and recv: [4] on rank 0 against [8] on rank 1",
    transposed_message: "the shape of send and recv: [2, 3] on rank 0 against [3, 2] on rank 1",
    any_source: f"the dtype of send and recv: {FLOAT_AND_INT}",
    asynchronous: f"the dtype of all_reduce: {FLOAT_AND_INT}",
    functional: "the reduce op of all_reduce: SUM on rank 0 against MAX on rank 1",
    coalesced: "the shape of all_reduce_coalesced: [2], [2, 3] on rank 0 "
    "against [2], [3, 2] on rank 1",
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_is_named(failure, case):
    report = failure(lambda comms: case(comms.rank))
    assert report.summary == f"collective mismatch in {CASES[case]}"


def test_a_mismatch_outranks_the_crash_that_it_caused(failure):
    report = failure(lambda comms: dist.all_reduce(torch.ones(4 + 4 * comms.rank)))
    assert report.summary.endswith("shape of all_reduce: [4] on rank 0 against [8] on rank 1")


def test_a_mismatch_outranks_the_wrong_value_that_it_caused(failure):
    def body(comms):
        x = typed(comms.rank, 1)
        dist.all_reduce(x)
        assert x.item() == 2

    report = failure(body)
    assert report.summary.endswith(FLOAT_AND_INT)
    assert "AssertionError" in report


def test_a_test_that_runs_on_after_a_mismatch_is_stopped(failure):
    def body(comms):
        dist.all_reduce(typed(comms.rank, 1))
        time.sleep(600)

    began = time.monotonic()
    assert failure(body, timeout=600).summary.endswith(FLOAT_AND_INT)
    assert time.monotonic() - began < 300


def test_subgroups_are_told_apart_and_ranks_are_global(failure):
    def body(comms):
        low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
        if comms.rank < 2:
            dist.all_reduce(torch.ones(7), group=low)
        if comms.rank > 0:
            dist.all_reduce(typed(comms.rank, 2), group=high)

    report = failure(body, world_size=3)
    assert report.summary.endswith("int32 on rank 1 against float32 on rank 2")
    assert "Call 1 of the group of ranks 1-2" in report


def test_a_group_that_the_test_opens_itself_is_checked(failure):
    def body(comms):
        dist.init_process_group("gloo")
        dist.all_reduce(typed(comms.rank, 2))
        dist.destroy_process_group()

    assert failure(body, init=False).summary.endswith(FLOAT_AND_INT)


def test_object_collectives_are_named(failure):
    def body(comms):
        if comms.rank:
            dist.broadcast_object_list([None], 0)
        else:
            dist.all_gather_object([None, None], "x")

    report = failure(body)
    assert "mismatch in the op" in report.summary
    assert "in all_gather_object()" in report
    assert "in broadcast_object_list()" in report


def reducer(comms):
    model = DistributedDataParallel(nn.Linear(2, 2))
    if comms.rank:
        dist.all_reduce(torch.ones(2, 3))
    else:
        model(torch.ones(2)).sum().backward()


def test_calls_from_the_reducer_of_ddp_are_seen(failure, line_of):
    report = failure(reducer)
    assert report.summary.endswith("[6] on rank 0 against [2, 3] on rank 1")
    assert f"{line_of(reducer, 'backward')} in backward()" in report


def test_a_call_that_one_rank_never_makes(failure):
    def body(comms):
        if comms.rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)

    assert failure(body).summary == (
        "collective mismatch: rank 0 started all_reduce, which rank 1 never called"
    )


def test_a_barrier_in_finally_shows_the_exception_behind_it(failure):
    def body(comms):
        try:
            if comms.rank:
                raise KeyError("no such layer")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    assert "while handling KeyError: no such layer" in failure(body)
