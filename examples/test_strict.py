"""Programs that pass on gloo and go wrong on NCCL. They fail here by default, with no GPU.

Read the reports with `pytest examples/test_strict.py --runxfail`.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure


def on_nccl(reason):
    return pytest.mark.xfail(reason=f"on NCCL, {reason}", raises=RankFailure, strict=True)


@on_nccl("the division races with the all_reduce")
def test_a_result_is_used_before_the_wait(with_comms):
    loss = torch.ones(1)
    work = dist.all_reduce(loss, async_op=True)
    mean = loss / with_comms.world_size
    work.wait()
    print(mean)


@on_nccl("the gradients may be zeroed before they are sent")
def test_an_input_is_reused_before_the_wait(with_comms):
    gradients = torch.ones(4)
    work = dist.all_to_all_single(torch.empty(4), gradients, async_op=True)
    gradients.zero_()
    work.wait()


@on_nccl("a first message blocks until the peer comes, so rank 0 never gets to the barrier")
def test_a_first_send_stays_open_over_a_collective(with_comms, rank):
    work = dist.isend(torch.ones(4), dst=1) if rank == 0 else None
    dist.barrier()
    work.wait() if work else dist.recv(torch.empty(4), src=0)


@on_nccl("neither rank can connect, since each waits for a receive")
def test_both_ranks_send_first(with_comms, rank):
    work = dist.isend(torch.ones(4), dst=1 - rank)
    dist.recv(torch.empty(4), src=1 - rank)
    work.wait()


def test_a_batch_mends_that(with_comms, rank):
    received = torch.empty(4)
    send = dist.P2POp(dist.isend, torch.ones(4), 1 - rank)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, 1 - rank)]):
        work.wait()
    assert received.tolist() == [1] * 4


@on_nccl("tags are ignored, so keys and values change places")
def test_messages_are_picked_by_tag(with_comms, rank):
    keys, values = torch.zeros(4), torch.ones(4)
    if rank == 0:
        for work in [dist.isend(keys, dst=1, tag=1), dist.isend(values, dst=1, tag=2)]:
            work.wait()
    else:
        dist.recv(values, src=0, tag=2)
        dist.recv(keys, src=0, tag=1)


@on_nccl("a batch and a plain call use different communicators")
def test_a_batched_send_meets_a_plain_receive(with_comms, rank):
    dist.barrier()
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(4), 1)])[0].wait()
    else:
        dist.recv(torch.empty(4), src=0)


@on_nccl("all ranks of a group must take part in its first call")
@pytest.mark.world_size(3)
def test_only_some_ranks_make_the_first_batch(with_comms, rank):
    if rank < 2:
        call = dist.P2POp(dist.irecv if rank else dist.isend, torch.ones(4), 1 - rank)
        dist.batch_isend_irecv([call])[0].wait()


@on_nccl("each rank's first collective may block its second")
def test_two_groups_in_opposite_orders(with_comms, rank):
    groups = [dist.new_group(), dist.new_group()]
    order = groups if rank == 0 else groups[::-1]
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in order]:
        work.wait()


@on_nccl("strides are ignored, so rank 1's columns end up in the wrong place")
def test_a_gather_into_columns(with_comms, rank):
    matrix = torch.zeros(3, 4)
    dist.gather(torch.ones(3, 2), list(matrix.chunk(2, dim=1)) if rank == 0 else None)


@on_nccl("there are no bitwise reduce ops")
def test_flags_are_combined_with_bor(with_comms, rank):
    dist.all_reduce(torch.tensor([1 << rank]), dist.ReduceOp.BOR)


@pytest.mark.world_size(2, backend="gloo")
def test_code_that_is_meant_for_gloo_says_so(with_comms, rank):
    dist.all_reduce(flags := torch.tensor([1 << rank]), dist.ReduceOp.BOR)
    assert flags.item() == 3
