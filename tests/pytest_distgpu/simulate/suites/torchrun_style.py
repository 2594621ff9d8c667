"""A suite for torchrun, which opens its group on import."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")


def test_sum():
    dist.all_reduce(x := torch.ones(1).cuda())
    assert (x.get_device(), x.item()) == (dist.get_rank(), 2)
