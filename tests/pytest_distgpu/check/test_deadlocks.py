"""Waits that nothing can release. Each would otherwise end as "timed out"."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def both_receive(comms):
    if comms.rank == 2:
        time.sleep(600)
    dist.recv(torch.ones(1), 1 - comms.rank)


def test_a_cycle_of_receives_while_another_rank_is_busy(failure, line_of):
    report = failure(both_receive, world_size=3)
    assert report.summary == (
        "deadlock: rank 0 waits in recv for rank 1; rank 1 waits in recv for rank 0"
    )
    assert "rank 0 waits in recv(float32[1], src=1)" in report
    assert "Stack of ranks 0-1:" in report
    assert f"{line_of(both_receive, 'dist.recv')}: in both_receive" in report


def test_tags_that_differ(failure):
    def body(comms):
        x = torch.ones(1)
        dist.recv(x, 0, tag=2) if comms.rank else dist.send(x, 1, tag=1)

    report = failure(body)
    assert report.summary.startswith("deadlock: rank 0 waits in send for rank 1")
    assert "dst=1, tag=1" in report
    assert "src=0, tag=2" in report


def test_a_cycle_across_groups(failure):
    def body(comms):
        groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
        dist.barrier(groups[comms.rank])
        dist.barrier(groups[comms.rank - 1])

    assert failure(body, world_size=3).summary == (
        "deadlock: rank 0 waits in barrier for rank 1; rank 1 waits in barrier for rank 2; "
        "rank 2 waits in barrier for rank 0"
    )


def test_groups_with_the_same_members_are_told_apart(failure):
    report = failure(lambda comms: dist.barrier([comms.group, dist.new_group()][comms.rank]))
    assert "rank 0 waits in barrier(), call 1 of the group of ranks 0-1" in report
    assert "rank 1 waits in barrier(), call 1 of the 2nd group of ranks 0-1" in report


@pytest.mark.parametrize("call", ["barrier", "recv"])
def test_waiting_for_a_rank_that_has_finished(failure, call):
    def body(comms):
        dist.all_reduce(torch.ones(3))
        if comms.rank == 0:
            dist.barrier() if call == "barrier" else dist.recv(torch.ones(1))

    report = failure(body)
    assert report.summary == f"deadlock: rank 0 waits in {call} for rank 1, which has finished"
    assert report.rank == 1
    assert "Last calls of rank 1:\n  #1  all_reduce(float32[3], SUM)" in report
    assert "batch" not in report


def train(comms, buffers, barrier, batches=4):
    model = DistributedDataParallel(nn.BatchNorm1d(2) if buffers else nn.Linear(2, 2))
    for _ in range(batches - comms.rank):
        loss = model(torch.randn(4, 2)).sum()
        loss.backward()
    if barrier:
        dist.barrier()


def test_uneven_batches_under_ddp(failure, line_of):
    report = failure(train, False, False)
    assert report.summary == "deadlock: rank 0 waits in all_reduce for rank 1, which has finished"
    assert f"{line_of(train, 'backward')} in backward(): 4 on rank 0, 3 on rank 1." in report
    assert "uneven batch counts" in report
    assert "model.join()" in report


@pytest.mark.parametrize(
    ("buffers", "barrier", "batches"), [(True, False, 4), (False, False, 2), (False, True, 4)]
)
def test_uneven_batches_that_hang_in_forward_or_meet_a_barrier(failure, buffers, barrier, batches):
    report = failure(train, buffers, barrier, batches)
    assert "deadlock" in report
    assert "uneven batch counts" in report


def test_evaluating_a_ddp_model_on_one_rank(failure):
    def body(comms):
        model = DistributedDataParallel(nn.BatchNorm1d(2))
        if comms.rank == 0:
            model(torch.randn(4, 2))

    report = failure(body)
    assert report.summary.startswith("deadlock: rank 0 waits in broadcast for rank 1")
    assert "model.module(...)" in report
    assert "uneven" not in report


def test_a_doubtful_hang_is_left_to_the_timeout_which_shows_the_last_calls(failure):
    def body(comms):
        dist.broadcast(torch.ones(3), 0)
        time.sleep(600) if comms.rank else dist.barrier()

    report = failure(body, timeout=4)
    assert report.summary.startswith("timed out after 4 s: rank 1 still running")
    assert not report.summary.startswith("deadlock")
    assert "Last calls of rank 0:" in report
    assert "#2  barrier()" in report
    assert "Last calls of rank 1:" in report


def test_each_way_of_waiting_is_recognised(failure):
    pool = ThreadPoolExecutor
    ways = [
        lambda x, group: dist.all_reduce(x, group=group, async_op=True).wait(),
        lambda x, group: dist.all_reduce(x, group=group, async_op=True).wait(timedelta(hours=1)),
        lambda x, group: dist.all_reduce(x, group=group, async_op=True).get_future().wait(),
        lambda x, group: funcol.all_reduce(x, "sum", group).wait(),
        lambda x, group: pool().submit(dist.all_reduce, x, group=group).result(),
        lambda x, group: dist.monitored_barrier(group),
        lambda x, group: dist.recv(x, group=group),
    ]

    def body(comms):
        groups = [dist.new_group([rank, (rank + 1) % len(ways)]) for rank in range(len(ways))]
        idle = pool()
        idle.submit(int).result()
        ways[comms.rank](torch.ones(1), groups[comms.rank])

    report = failure(body, world_size=len(ways))
    assert report.summary.startswith("deadlock: ")
    assert all(f"\nrank {rank} waits in " in report for rank in range(len(ways)))
