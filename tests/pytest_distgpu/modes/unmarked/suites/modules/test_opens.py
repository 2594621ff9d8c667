"""Opens a process group on import, and uses it there."""

import unittest

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh

init_process_group("gloo")
PAIR = dist.new_group([0, 1], backend="gloo")
OTHERS = dist.new_group([1, 2])
MESH = init_device_mesh("cpu", (dist.get_world_size(),))
TOTAL = torch.tensor(dist.get_rank())
dist.all_reduce(TOTAL)
dist.barrier()

RANK = dist.get_rank()
FROM_LAST, PART, GATHERED, NOTE = [RANK], [None], [None] * 3, [RANK]
dist.broadcast_object_list(FROM_LAST, src=2)
dist.scatter_object_list(PART, list("abc") if RANK == 1 else None, src=1)
dist.gather_object(RANK, None if RANK else GATHERED)
if RANK < 2:
    [dist.recv_object_list, dist.send_object_list][RANK](NOTE, 1 - RANK)


def test_real_objects(rank):
    assert ([2], ["abc"[rank]], [max(rank, 1)]) == (FROM_LAST, PART, NOTE)
    assert rank or GATHERED == [0, 1, 2]


@pytest.mark.skipif(dist.get_backend() != "gloo", reason="gloo only")
def test_real_groups(rank):
    assert (TOTAL.item(), MESH.get_local_rank()) == (3, rank)
    assert dist.get_rank(OTHERS) == rank - 1


def test_mismatch():
    op = dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(1), op)


class Case(unittest.TestCase):
    def test_case(self):
        self.assertEqual(TOTAL.item(), 3)
