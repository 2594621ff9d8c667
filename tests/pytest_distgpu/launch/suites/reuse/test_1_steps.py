"""Clean and unclean tests by turns. Each prints its process id."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

UNCLEAN = ["fail", "skip", "leak", "destroy", "thread", "mismatch", "unreceived"]
STEPS = [step for what in UNCLEAN for step in (f"before_{what}", what)] + ["last"]


@pytest.fixture(autouse=True)
def show(with_comms):
    print(os.getpid(), end="")


@pytest.mark.world_size(2, strict=False)  # NCCL's rules would fail the unreceived message
@pytest.mark.parametrize("what", STEPS)
def test(what, with_comms, tmp_path):
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x == with_comms.world_size
    assert what != "fail" or with_comms.rank == 0
    if what == "skip":
        pytest.skip()
    if what == "leak":
        dist.new_group()
    if what == "destroy":
        dist.destroy_process_group()
    if what == "thread":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if what == "mismatch":
        dist.all_reduce(x.to([torch.int32, torch.float32][with_comms.rank]))
    if what == "unreceived" and with_comms.rank:
        dist.isend(x, 0)
