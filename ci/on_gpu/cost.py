"""One all-reduce on two ranks that share a GPU, under our harness."""

import pytest
import torch
import torch.distributed as dist


def all_reduce(device):
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert total.item() == 2


@pytest.mark.gpu(1)
@pytest.mark.world_size(2)
@pytest.mark.parametrize("index", range(4))
def test_ours(with_comms, index):
    all_reduce(with_comms.device)
