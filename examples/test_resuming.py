"""Resumes a job from every state that a crash can leave: `pytest examples/test_resuming.py`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distgpu import ResumeError, assert_resumes

STEPS = 2


def train(comms, directory, barrier=True):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(4, 1).to(comms.device))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    start = max((int(path.parent.name) for path in directory.glob("*/DONE")), default=0)
    if start:
        saved = torch.load(directory / str(start) / f"rank-{comms.rank}.pt")
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step in range(start + 1, STEPS + 1):
        torch.manual_seed(step * comms.world_size + comms.rank)
        optimizer.zero_grad()
        model(torch.randn(8, 4, device=comms.device)).square().mean().backward()
        optimizer.step()
        scheduler.step()

        folder = directory / str(step)
        folder.mkdir(exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state, folder / f"rank-{comms.rank}.pt")
        if barrier:
            dist.barrier()
        if comms.rank == 0:
            (folder / "DONE").touch()
    return parts


def test_the_job_resumes_wherever_it_crashes():
    assert_resumes(train, world_size=2, max_states=10)  # a quick sample; the default is 200


@pytest.mark.xfail(raises=ResumeError, strict=True, reason="rank 1 may still be writing")
def test_a_marker_needs_a_barrier():
    assert_resumes(train, world_size=2, args=(False,), max_states=10)
