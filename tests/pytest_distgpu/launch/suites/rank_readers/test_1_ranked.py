"""Imports a library that reads LOCAL_RANK."""

import os
import random

import pytest
import ranked
import torch.distributed as dist

DRAWN = random.random()


@pytest.mark.world_size(2, 3, 1)
def test_sizes(with_comms):
    assert with_comms.local_rank == ranked.LOCAL_RANK
    assert os.getpid() != ranked.IMPORTED_BY
    assert os.environ["RANKED_CACHE"] == f"cache-{with_comms.local_rank}"


def test_numbers_drawn_on_import_agree(with_comms):
    drawn = [None, None]
    dist.all_gather_object(drawn, DRAWN)
    assert drawn == [DRAWN] * 2
