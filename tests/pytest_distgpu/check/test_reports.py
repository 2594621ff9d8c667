"""Reports reach the bug: past wrappers, by the names of groups, and with the right advice."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def wrapper(x):
    dist.all_reduce(x)


def through_a_wrapper(comms):
    if comms.rank:
        wrapper(torch.ones(1).int())
    else:
        wrapper(torch.ones(1).float())


def test_ranks_that_share_a_wrapper_show_their_callers(failure, line_of):
    rows = [row for row in failure(through_a_wrapper).splitlines() if "called from" in row]
    assert [row.rpartition(".py")[2] for row in rows] == [
        line_of(through_a_wrapper, kind) for kind in ("float()", "int()")
    ]


def test_a_group_is_called_by_its_name_in_the_mesh(failure):
    def body(comms):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        dist.barrier(mesh.get_group("dp" if comms.rank == 3 else "tp"))
        dist.barrier()

    report = failure(body, world_size=4)
    assert "rank 3 waits in barrier on dp for rank 1" in report.summary
    assert "rank 2 waits in barrier(), call 1 of the tp group of ranks 2-3" in report


def test_a_deadlock_shows_all_open_calls_and_which_is_waited_for(failure):
    def body(comms):
        peer = (comms.rank + 1) % 3
        calls = [dist.P2POp(op, torch.ones(1), peer) for op in (dist.irecv, dist.isend, dist.isend)]
        dist.batch_isend_irecv(calls)[1].wait()

    report = failure(body, world_size=3)
    lines = report.partition("\nrank 1 waits in ")[2].splitlines()
    assert lines[0] == "isend(float32[1], dst=2)"
    assert lines[2].startswith("  also open: irecv(float32[1], src=2), from ")


def logs_each_step(comms):
    model = DistributedDataParallel(nn.Linear(4, 4))
    for _ in range(3):
        loss = model(torch.ones(4)).sum()
        loss.backward()
        if comms.rank == 0:
            dist.all_reduce(loss.detach())


def logs_first(comms):
    model = DistributedDataParallel(nn.Linear(4, 4))
    if comms.rank == 0:
        dist.all_reduce(torch.ones(1))
    for _ in range(3):
        model(torch.ones(4)).sum().backward()


@pytest.mark.parametrize("body", [logs_each_step, logs_first])
def test_an_extra_call_is_not_blamed_on_batch_counts(failure, body):
    report = failure(body)
    assert "rank 0 makes a call that rank 1 does not" in report
    assert "join()" not in report


def test_a_mismatch_ends_the_test_while_a_thread_polls(failure):
    def poll():
        while True:
            time.sleep(0.05)

    def body(comms):
        threading.Thread(target=poll, daemon=True).start()
        dist.broadcast(torch.ones(1), 0) if comms.rank else dist.all_reduce(torch.ones(1))

    began = time.monotonic()
    assert failure(body, timeout=600).summary.startswith("collective mismatch in the op")
    assert time.monotonic() - began < 300


def test_a_deadlock_is_found_with_200_groups_open(failure):
    def body(comms):
        groups = [dist.new_group() for _ in range(200)]
        dist.barrier(groups[comms.rank])

    assert failure(body).summary.startswith("deadlock: rank 0 waits in barrier for rank 1")
