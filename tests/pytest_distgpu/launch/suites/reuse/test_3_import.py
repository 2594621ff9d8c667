"""Kept ranks must agree on what a new module draws on import."""

import torch
import torch.distributed as dist

DRAWN = torch.rand(1).item()


def test_same_on_import(with_comms):
    found = [None, None]
    dist.all_gather_object(found, DRAWN)
    assert found == [DRAWN] * 2
