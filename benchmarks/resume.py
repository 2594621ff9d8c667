"""The time of `assert_resumes` on 50 crash states, beside 100 plain launches of the same job.

The job is DDP with AdamW on two ranks. Each rank saves a file, and rank 0 then marks the folder.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distgpu import assert_resumes, run

STATES, LAUNCHES = 50, 100
STEPS, SAVE_EVERY = 6, 2


def train(comms, directory):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.Generator().manual_seed(comms.rank)
    start = 0
    if markers := sorted(directory.glob("*/DONE")):
        saved = torch.load(markers[-1].with_name(f"{comms.rank}.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        data.set_state(saved["data"])
        start = saved["step"]
    for step in range(start + 1, STEPS + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 8, generator=data)).square().mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            folder = directory / f"step-{step}"
            folder.mkdir(exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"data": data.get_state(), "step": step}
            torch.save(state, folder / f"{comms.rank}.pt")
            dist.barrier()
            if comms.rank == 0:
                (folder / "DONE").touch()
    return model.state_dict()


def launches(count):
    began = time.perf_counter()
    for _ in range(count):
        with tempfile.TemporaryDirectory() as directory:
            run(train, world_size=2, args=(Path(directory),), device="cpu")
    return time.perf_counter() - began


def crash_states():
    began = time.perf_counter()
    counts = assert_resumes(train, world_size=2, max_states=STATES, device="cpu")
    assert counts.tried == STATES
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    launches(3)  # starts the template, which then learns what the ranks import
    pairs = [(crash_states(), launches(LAUNCHES)) for _ in range(repeats)]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    print(f"{STATES} crash states:    {ours:6.2f} s")
    print(f"{LAUNCHES} plain launches: {plain:6.2f} s")
    print(f"ratio: {ours / plain:.2f} (the target is at most 1)")


if __name__ == "__main__":
    main()
