"""Reads no rank, so its ranks share one import."""

import os
import uuid

import pytest
import torch.distributed as dist

TOKEN = uuid.uuid4()


@pytest.mark.parametrize("turn", range(2))
def test_one_import_for_all_ranks(with_comms, turn):
    import lazy

    tokens = [None, None]
    dist.all_gather_object(tokens, TOKEN)
    assert tokens == [TOKEN] * 2
    assert os.getpid() == lazy.IMPORTED_BY
