"""A rank dies during training. The job resumes at another size, and ends where it would have."""

import os
import signal

import torch
from torch import nn

from fsdp_lite import FSDP, full_state_dict, load_checkpoint, save_checkpoint
from pytest_distgpu import run

STEPS = 6


def train(comms, checkpoint, first_step=0, fatal_step=None):
    """Returns the final weights or, if a peer was lost, the step to resume from."""
    torch.manual_seed(0)
    batches = torch.randn(STEPS, 12, 8)
    model = FSDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if first_step:
        load_checkpoint(checkpoint, model, optimizer)
    for step in range(first_step, STEPS):
        loss = model(batches[step].chunk(comms.world_size)[comms.rank]).square().mean()
        if step == fatal_step and comms.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            loss.backward()
        except RuntimeError:  # gloo has lost the connection
            return step
        optimizer.step()
        optimizer.zero_grad()
        save_checkpoint(checkpoint, model, optimizer)
    return full_state_dict(model)


def test_resuming_after_a_crash_equals_the_unbroken_run(tmp_path):
    unbroken, _ = run(train, world_size=2, args=(tmp_path / "unbroken",), device="cpu")

    checkpoint = tmp_path / "broken"
    step, dead = run(train, world_size=2, args=(checkpoint, 0, 3), device="cpu", expect_crash=[1])
    assert (step, dead) == (3, None)

    resumed, *_ = run(train, world_size=3, args=(checkpoint, step), device="cpu")
    torch.testing.assert_close(resumed, unbroken)
