"""Accumulates under no_sync and syncs every few steps. Runs under torchrun, and prints losses."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import fsdp_lite

STEPS, SYNC_EVERY = 12, 3


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, step):
        return self.last(self.first(x).tanh())


class Unused(Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 8)


class Branching(Plain):
    def __init__(self):
        super().__init__()
        # More branches than steps between syncs: each sync leaves one out.
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(SYNC_EVERY + 1))

    def forward(self, x, step):
        return super().forward(self.branches[step % len(self.branches)](x), step)


MODELS = {"plain": Plain, "unused": Unused, "branching": Branching}


def train(kind, wrapper=None, device="cpu"):
    """The loss at each step, on the whole batch. With no wrapper, in this process alone."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if wrapper else (0, 1)
    torch.manual_seed(rank)  # only rank 0 starts from the right weights
    model = MODELS[kind]().to(device)
    if wrapper == "ddp":
        model = fsdp_lite.DDP(model, find_unused_parameters=kind != "plain")
    elif wrapper == "fsdp":
        model = fsdp_lite.FSDP(model, auto_wrap_policy=fsdp_lite.ModuleWrapPolicy({nn.Linear}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    batches = torch.randn(STEPS, 8, 8, generator=torch.Generator().manual_seed(1)).to(device)
    losses = []
    for step, batch in enumerate(batches):
        x = batch.chunk(size)[rank]
        syncs = (step + 1) % SYNC_EVERY == 0
        with model.no_sync() if wrapper and not syncs else contextlib.nullcontext():
            loss = nn.functional.mse_loss(model(x, step), x[:, :1])
            loss.backward()
        if syncs:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    total = torch.stack(losses)
    if wrapper:
        dist.all_reduce(total)
    return (total / size).tolist()


if __name__ == "__main__":
    kind, wrapper, device = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    print(json.dumps(train(kind, wrapper, device)))
    dist.destroy_process_group()
