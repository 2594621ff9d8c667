"""Uses the group that conftest.py opened."""

import os

import torch.distributed as dist


def test_true_ranks():
    seen = [None] * 2
    dist.all_gather_object(seen, os.environ["OWN_LOG"])
    assert seen == ["log-0", "log-1"]
