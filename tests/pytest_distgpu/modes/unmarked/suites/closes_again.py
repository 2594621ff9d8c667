"""Opens a group on import, and closes it again."""

import torch.distributed as dist

dist.init_process_group("gloo")
RANK = dist.get_rank()
dist.destroy_process_group()


def test_it(rank):
    assert rank == RANK
