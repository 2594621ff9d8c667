"""What `distgpu run` adds to a small torchrun job, and what our entry point adds to `import torch`.

    python benchmarks/commands.py [--turns 5]

The two sides take turns, so that load on the machine falls on both.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = """
import os, torch, torch.distributed as dist
from torch import nn

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters())
x, target = torch.randn(2, 8, 32, 64, device=device)
for step in range(20):
    nn.functional.mse_loss(model(x), target).backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(dist.get_backend())
dist.destroy_process_group()
"""
# All that `import torch` does for us, timed in a process that has the rest of it behind it.
ENTRY_POINT = """
import importlib.metadata, time
began = time.perf_counter()
import torch
whole = time.perf_counter() - began
(ours,) = importlib.metadata.entry_points(group="torch.backends", name="distgpu")
began = time.perf_counter()
ours.load()()
print(time.perf_counter() - began, whole)
"""
TARGET = 1.3
ENV = {**os.environ, "OMP_NUM_THREADS": "1"}
ENV.pop("CUDA_VISIBLE_DEVICES", None)
ENV.pop("PYTHONDONTWRITEBYTECODE", None)


def timed(command, backend, **variables):
    """The seconds of a job, by the clock and of CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, env={**ENV, **variables}, capture_output=True, text=True)
    if done.returncode or done.stdout.split() != [backend]:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def job(script, turns):
    distgpu = [Path(sys.executable).with_name("distgpu"), "run", "--gpus", "2", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    pairs = [
        (timed(torchrun, "gloo", CUDA_VISIBLE_DEVICES=""), timed([*distgpu, *torchrun], "nccl"))
        for _ in range(turns + 1)
    ][1:]  # the first may have to build the simulated GPUs
    for index, title in enumerate(["whole job", "its CPU time"]):
        cpu, simulated = ([side[index] for side in sides] for sides in zip(*pairs, strict=True))
        ratio = statistics.median(a / b for a, b in zip(simulated, cpu, strict=True))
        print(
            f"{title:<13} on CPU {statistics.median(cpu):5.2f} s, "
            f"under distgpu run {statistics.median(simulated):5.2f} s: {ratio:.2f} times "
            f"(target {TARGET}: {'met' if ratio <= TARGET else 'MISSED'})"
        )


def entry_point():
    env = {**ENV, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    said = subprocess.check_output([sys.executable, "-c", ENTRY_POINT], env=env, text=True)
    ours, whole = (float(word) * 1000 for word in said.split())
    print(f"with no simulation, our entry point takes {ours:.2f} ms of {whole:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "train.py")
        script.write_text(TRAIN)
        job(script, turns)
    entry_point()


if __name__ == "__main__":
    main()
