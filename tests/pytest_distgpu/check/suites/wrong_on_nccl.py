"""One program for each of NCCL's rules. gloo runs them all, and strict fails them all."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.world_size(2, timeout=60)
LARGE = 1 << 23  # elements: NCCL lets a small send through


@pytest.fixture
def ones(with_comms):
    return lambda *shape, **options: torch.ones(*shape, device=with_comms.device, **options)


def test_output_read_before_the_wait(ones):
    x = ones(LARGE)
    work = dist.all_reduce(x, async_op=True)
    doubled = x * 2
    work.wait()
    del doubled


def test_both_send_first(ones, rank):
    work = dist.isend(ones(LARGE), 1 - rank)
    dist.recv(ones(LARGE), 1 - rank)
    work.wait()


def test_both_receive_first(ones, rank):
    work = dist.irecv(ones(1), 1 - rank)
    dist.send(ones(1), 1 - rank)
    work.wait()


def test_tags_out_of_order(ones, rank):
    if rank == 0:
        for work in [dist.isend(ones(1) * tag, 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        for tag in (2, 1):
            dist.recv(x := ones(1), 0, tag=tag)
            assert x.item() == tag


def test_a_batch_meets_a_plain_receive(ones, rank):
    dist.all_reduce(ones(1))
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(1), 1)])[0].wait()
    else:
        dist.recv(ones(1), 0)


def test_first_send_open_over_a_collective(ones, rank):
    work = dist.isend(ones(1), 1) if rank == 0 else None
    dist.all_reduce(ones(1))
    work.wait() if work else dist.recv(ones(1), 0)


@pytest.mark.world_size(3, timeout=60)
def test_first_batch_on_some_ranks(ones, rank):
    if rank < 2:
        call = dist.P2POp(dist.irecv if rank else dist.isend, ones(1), 1 - rank)
        dist.batch_isend_irecv([call])[0].wait()


def test_groups_in_opposite_orders(ones, rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(ones(1), group=group)
    order = groups[::-1] if rank else groups
    for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in order]:
        work.wait()


def test_receive_from_any_source(ones, rank):
    dist.recv(ones(1)) if rank else dist.send(ones(1), 1)


@pytest.mark.parametrize("op", ["BAND", "BOR", "BXOR"])
def test_bitwise_reduce_op(ones, op):
    dist.all_reduce(ones(1, dtype=torch.int32), getattr(dist.ReduceOp, op))


def test_sparse_all_reduce(ones):
    dist.all_reduce(ones(2).to_sparse())


def test_transposed_tensor(ones):
    dist.all_reduce(ones(2, 3).T)
