"""Each kind of distributed bug, as a strict xfail.

Read the reports with `pytest examples/test_bugs.py --runxfail`.
"""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distgpu import RankFailure

pytestmark = pytest.mark.world_size(2, device="cpu")


def bug(reason):
    return pytest.mark.xfail(reason=reason, raises=RankFailure, strict=True)


@bug("mismatch: gloo adds up the bytes of a float and an int")
def test_dtypes_differ(with_comms):
    dist.broadcast(torch.zeros(4), src=0)
    correct = torch.tensor([3], dtype=torch.int32)
    if with_comms.rank == 0:
        dist.all_reduce(correct.float())
    else:
        dist.all_reduce(correct)


@bug("mismatch: rows are added to columns")
def test_shapes_differ(with_comms):
    weight = torch.ones(2, 3)
    dist.all_reduce(weight if with_comms.rank == 0 else weight.T.contiguous())


@bug("mismatch: gloo aborts the process")
def test_last_batches_differ_in_size(with_comms):
    predictions = torch.ones(4 - with_comms.rank)
    dist.all_gather([torch.empty_like(predictions) for _ in range(2)], predictions)


@bug("mismatch: the result is neither the sum nor the maximum")
def test_reduce_ops_differ(with_comms):
    op = dist.ReduceOp.SUM if with_comms.rank == 0 else dist.ReduceOp.MAX
    dist.all_reduce(torch.ones(4), op)


@bug("mismatch: each rank takes itself for the root")
def test_roots_differ(with_comms):
    dist.broadcast(torch.ones(4), src=with_comms.rank)


@bug("mismatch: rank 0 expects more than rank 1 sends")
def test_split_sizes_differ(with_comms):
    splits = [2, 2] if with_comms.rank == 0 else [1, 3]
    dist.all_to_all_single(torch.empty(4), torch.ones(4), splits, splits)


@bug("mismatch: half of the buffer is never filled")
def test_a_message_is_shorter_than_its_buffer(with_comms):
    if with_comms.rank == 0:
        dist.send(torch.ones(4), dst=1)
    else:
        dist.recv(torch.empty(8), src=0)


@bug("mismatch: an all_reduce meets a barrier")
def test_only_rank_0_averages_the_loss(with_comms):
    if with_comms.rank == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


@bug("deadlock: both ranks receive before they send")
def test_both_ranks_receive_first(with_comms):
    peer = 1 - with_comms.rank
    dist.recv(torch.empty(1), src=peer)
    dist.send(torch.ones(1), dst=peer)


@bug("deadlock: two groups are used in opposite orders")
def test_groups_in_opposite_orders(with_comms):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if with_comms.rank == 0 else reversed(groups):
        dist.all_reduce(torch.ones(1), group=group)


@bug("deadlock: rank 0 has one batch more")
def test_uneven_batches(with_comms):
    model = DistributedDataParallel(nn.Linear(4, 1))
    batches = torch.randn(7, 8, 4)
    for batch in batches[with_comms.rank :: with_comms.world_size]:
        model(batch).sum().backward()


@bug("layout: gloo reduces the first three elements in memory, and not the column")
def test_a_column_of_a_matrix(with_comms):
    counts = torch.ones(3, 2)
    dist.all_reduce(counts[:, 0])


@bug("layout: rank 1 gets the weight's memory in the wrong order")
def test_one_tensor_is_transposed_in_memory(with_comms):
    weight = torch.arange(6.0).view(2, 3) if with_comms.rank == 0 else torch.empty(3, 2).T
    dist.broadcast(weight, src=0)


@bug("mismatch: every rank must make every group, also those of others")
@pytest.mark.world_size(4, device="cpu")
def test_each_rank_makes_only_its_own_group(with_comms):
    dist.new_group([0, 1] if with_comms.rank < 2 else [2, 3])


@pytest.mark.xfail(
    reason="race: rank 1 may read before rank 0 has written",
    raises=FileNotFoundError,
    strict=False,  # a race is not always lost
)
def test_a_missing_barrier(with_comms, tmp_path):
    """Passes by luck, mostly. Try `--distgpu-jitter=1 --runxfail`."""
    if with_comms.rank == 0:
        (tmp_path / "vocabulary").write_text("a b c")
    # dist.barrier() belongs here.
    time.sleep(0.01)  # other work, which gives rank 0 time enough
    assert (tmp_path / "vocabulary").read_text() == "a b c"


@pytest.mark.xfail(
    reason="mismatch: each rank goes through a set of strings in its own order",
    raises=RankFailure,
    strict=False,  # forked ranks agree on the order, and ranks under torchrun do not
)
def test_collectives_in_the_order_of_a_set(with_comms):
    """Passes while the ranks share a hash seed. Try `--distgpu-jitter=1 --runxfail`."""
    metrics = {name: torch.ones(size) for size, name in enumerate("abcdefgh", 1)}
    for name in set(metrics) - {"a"}:  # sorted() belongs here.
        dist.all_reduce(metrics[name])
