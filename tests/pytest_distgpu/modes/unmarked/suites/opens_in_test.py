"""Opens its group in the test, so that ranks can be forks."""

import torch
import torch.distributed as dist


def test_it():
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total == 3
    ranks = [None, None]
    dist.all_gather_object(ranks, dist.get_rank())
    assert ranks == [0, 1]
