"""Making a group is a collective too."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def own_pair(comms):
    dist.barrier(dist.new_group([0, 3] if comms.rank in (0, 3) else [1, 2]))


def test_lists_that_differ(failure, line_of):
    report = failure(own_pair, world_size=4)
    assert report.summary.startswith("collective mismatch in the ranks of new_group: [0, 3] on ")
    assert line_of(own_pair, "new_group") in report
    assert "Every rank must make every new_group() call" in report


def members_only(comms):
    if comms.rank < 2:
        dist.new_group([0, 1])
    dist.new_group([0, 1, 2])


def test_a_rank_that_skips_a_group_of_others(failure, line_of):
    report = failure(members_only, world_size=3)
    assert report.summary.endswith("new_group: [0, 1] on ranks 0-1 against [0, 1, 2] on rank 2")
    assert line_of(members_only, "[0, 1])") in report
    assert line_of(members_only, "[0, 1, 2])") in report


@pytest.mark.parametrize(
    ("then", "end"),
    [(int, ", which has finished"), (dist.barrier, "; rank 1 waits in barrier for rank 0")],
)
def test_a_member_that_leaves_the_call_out(failure, then, end):
    report = failure(lambda comms: then() if comms.rank else dist.new_group([0, 1]))
    assert report.summary == f"deadlock: rank 0 waits in new_group for rank 1{end}"
    assert "rank 0 waits in new_group([0, 1])" in report


def total(group):
    dist.all_reduce(x := torch.ones(1), group=group)
    return x.item()


@pytest.mark.world_size(4, device="cpu")
def test_local_synchronization_and_meshes_raise_no_alarm(with_comms, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    pair = dist.new_group([0, 3] if rank in (0, 3) else [1, 2], use_local_synchronization=True)
    assert [total(pair), total(mesh.get_group("tp")), total(dist.new_group())] == [2, 2, 4]


@pytest.mark.world_size(3, device="cpu")
def test_calls_that_differ_and_do_no_harm(with_comms, rank):
    assert total(dist.new_group([rank])) == 1
    assert total(dist.new_group([2 - i for i in range(3)] if rank else None)) == 3
    if rank < 2:
        assert total(dist.new_group([0, 1])) == 2
    assert total(None) == 3


@pytest.mark.world_size(2, device="cpu")
def test_catching_the_timeout_of_new_group(with_comms, rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            dist.new_group(timeout=timedelta(seconds=1))
