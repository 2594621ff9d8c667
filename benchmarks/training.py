"""Step time and peak memory of fsdp_lite's FSDP and DDP beside torch's, on CPU with gloo.

    python benchmarks/training.py [--only time|memory] [--width 64|512]

Memory is read from /proc and needs Linux with glibc.
"""

import argparse
import ctypes
import gc
import os
import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from scheduling import as_in_a_job
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdp_lite
from pytest_distgpu import run

LAYERS, BATCH, LENGTH = 8, 8, 32  # the batch is each rank's
STEPS = {64: 300, 512: 30}  # by width
LAYER = nn.TransformerEncoderLayer
M_MMAP_THRESHOLD = -3


def fsdp1(model):
    policy = ModuleWrapPolicy({LAYER})
    return torch_fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu")
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        torch_fsdp.fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "our FSDP": lambda m: fsdp_lite.FSDP(m, auto_wrap_policy=fsdp_lite.ModuleWrapPolicy({LAYER})),
    "torch FSDP1": fsdp1,
    "torch FSDP2": fsdp2,
    "our DDP": fsdp_lite.DDP,
    "torch DDP": nn.parallel.DistributedDataParallel,
}
SHARDED = ["our FSDP", "torch FSDP1", "torch FSDP2"]


def trainer(name, width):
    """A function that takes one step and returns its loss."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = (LAYER(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(LAYERS))
    model = WRAPPERS[name](nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(1 + dist.get_rank())
    x, target = torch.randn(2, BATCH, LENGTH, width)

    def step():
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def step_times(comms, width):
    """Median milliseconds by wrapper. They take turns, so load on the machine falls on all."""
    steps = {name: trainer(name, width) for name in WRAPPERS}
    names = list(steps)
    times = {name: [] for name in names}
    losses = {}
    for turn in range(2 + STEPS[width]):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            dist.barrier()
            start = time.perf_counter()
            losses[name] = steps[name]()
            times[name].append(time.perf_counter() - start)
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise AssertionError(f"the wrappers did not do the same training: {losses}")
    return {name: 1e3 * statistics.median(found[2:]) for name, found in times.items()}


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_memory(comms, name, width):
    """Growth of the resident set, which unlike torch's profiler includes gloo's own buffers."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 4096)  # a freed tensor goes straight back to the system
    trainer(name, 8)()  # loads the code
    gc.collect()
    libc.malloc_trim(0)
    before = resident_mib("VmRSS")
    step = trainer(name, width)
    for _ in range(3):
        step()
    return resident_mib("VmHWM") - before


def launch(function, world_size, *args):
    options = {"world_size": world_size, "device": "cpu", "check": False, "timeout": 900}
    return run(as_in_a_job, args=(function, *args), **options)


def report(title, figures, unit, targets):
    print(f"{title}: " + ", ".join(f"{name} {x:.1f} {unit}" for name, x in figures.items()))
    for ours, peers, target in targets:
        peer = min(peers, key=figures.get)
        ratio = figures[ours] / figures[peer]
        verdict = "met" if ratio <= target else "MISSED"
        print(f"  {ours} / {peer} = {ratio:.2f} (target {target}: {verdict})", flush=True)


def compare_time(width):
    times = launch(step_times, 2, width)[0]
    targets = [("our FSDP", SHARDED[1:], 0.8 if width == 64 else 0.9)]
    report(f"step, width {width}", times, "ms", [*targets, ("our DDP", ["torch DDP"], 1.0)])


def compare_memory(width):
    ours = {}
    for ranks in (2, 4):
        peaks = {name: max(launch(peak_memory, ranks, name, width)) for name in SHARDED}
        report(f"peak, width {width}, {ranks} ranks", peaks, "MiB", [("our FSDP", SHARDED[1:], 1)])
        ours[ranks] = peaks["our FSDP"]
    print(f"  our FSDP, 4 ranks / 2 ranks = {ours[4] / ours[2]:.2f} (target: below 1)")


def main():
    parts = {"time": compare_time, "memory": compare_memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--width", type=int, choices=STEPS)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    for part in [options.only] if options.only else parts:
        for width in [options.width] if options.width else STEPS:
            parts[part](width)


if __name__ == "__main__":
    main()
