"""What the check costs with default settings: on against off, taking turns, on two gloo ranks.

On includes NCCL's rules and the search for missing waits. Off means that torch is untouched. Each
cost is the median over pairs of turns, with its 95% confidence interval. The last line is the time
that a deadlock takes to be reported.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fsdp_lite
from pytest_distgpu import RankFailure, run
from pytest_distgpu._check import kernels

TESTS = """
import os, pytest, torch, torch.distributed as dist

@pytest.mark.parametrize("turn", range(int(os.environ["TURNS"])))
def test_sum(with_comms, turn):
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2
"""

# Two pytest processes pass a token, so that their tests alternate.
CONFTEST = """
import json, os, time, pytest
from pytest_distgpu._check import kernels

if os.environ["CHECK"] == "off":
    kernels.attach = lambda: None  # else ranks would pay for detaching
mine, other = map(int, os.environ["TOKEN"].split())
pid, seconds = os.getpid(), []

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol():
    if os.getpid() != pid:
        return (yield)
    os.read(mine, 1)
    began = time.perf_counter()
    result = yield
    seconds.append(time.perf_counter() - began)
    time.sleep(0.01)  # for the ranks that are forked ahead of the next test
    os.write(other, b".")
    return result

def pytest_sessionfinish():
    with open(os.environ["CHECK"], "w") as file:
        json.dump(seconds, file)
"""


def linear_step(width):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return training_step(layers, torch.randn(32, width))


def transformer_step(width, wrap=DistributedDataParallel):
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0) for _ in range(8)]
    return training_step(layers, torch.randn(16, 4, width), wrap)


def our_fsdp(model):
    return fsdp_lite.FSDP(nn.Sequential(*map(fsdp_lite.FSDP, model)))


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def training_step(layers, inputs, wrap=DistributedDataParallel):
    model = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def lone_all_reduce():
    x = torch.zeros(1)
    return lambda: dist.all_reduce(x)


def take_turns(comms, make_step, arguments, turns, steps):
    step = make_step(*arguments)
    seconds = {"on": [], "off": []}
    for turn in range(turns):
        for check in sorted(seconds, reverse=turn % 2):
            # Attaching empties the caches and slows the next steps, so both sides do it.
            kernels.detach()
            kernels.attach()
            if check == "off":
                kernels.detach()
            step()
            step()
            seconds[check].append(statistics.median(timeit.repeat(step, number=1, repeat=steps)))
    return seconds


def trivial_tests(turns):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_trivial.py").write_text(TESTS)
        Path(directory, "conftest.py").write_text(CONFTEST)
        on, off = os.pipe(), os.pipe()
        os.write(on[1], b".")
        sides = {"on": ((on[0], off[1]), []), "off": ((off[0], on[1]), ["--distgpu-no-check"])}
        command = [sys.executable, "-m", "pytest", "--distgpu-device=cpu"]
        command += ["-p", "no:randomly", "-p", "no:asyncio"]
        processes = [
            subprocess.Popen(
                [*command, *options],
                cwd=directory,
                env=dict(os.environ, CHECK=check, TURNS=str(turns), TOKEN=f"{fds[0]} {fds[1]}"),
                pass_fds=fds,
                stdout=subprocess.DEVNULL,
            )
            for check, (fds, options) in sides.items()
        ]
        for fd in (on[1], off[1]):
            os.close(fd)
        if any([process.wait() for process in processes]):  # noqa: C419  (wait for both)
            sys.exit("a trivial test failed")
        return {check: json.loads(Path(directory, check).read_text()) for check in sides}


def both_receive(comms, stamp):
    dist.barrier()
    stamp.write_text(str(time.time()))
    dist.recv(torch.ones(1), 1 - comms.rank)


def time_to_a_deadlock_report():
    with tempfile.TemporaryDirectory() as directory:
        stamp = Path(directory, "blocked")
        with contextlib.suppress(RankFailure):
            run(both_receive, world_size=2, args=(stamp,), device="cpu", timeout=10)
        return time.time() - float(stamp.read_text())


def show(name, seconds, target=None):
    on, off = seconds["on"][2:], seconds["off"][2:]
    costs = sorted(a / b - 1 for a, b in zip(on, off, strict=True))
    cost = statistics.median(costs)
    outside = max(0, int(len(costs) / 2 - math.sqrt(len(costs))))  # by the sign test
    interval = f"[{costs[outside]:+.1%}, {costs[-1 - outside]:+.1%}]"
    times = f"off {statistics.median(off) * 1e3:6.2f} ms, on {statistics.median(on) * 1e3:6.2f} ms"
    goal = f" (target {target:.0%}: {'met' if cost <= target else 'MISSED'})" if target else ""
    print(f"{name:<24} {times}, {cost:+.1%} {interval}{goal}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=60)
    turns = parser.parse_args().turns
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # device="cpu" would leave NCCL's rules out
    cases = [
        ("DDP step, transformer", transformer_step, (64,), 5, 0.06),
        ("DDP step, 4 x 512 wide", linear_step, (512,), 9, 0.06),
        ("DDP step, 4 x 128 wide", linear_step, (128,), 41, 0.06),
        ("all_reduce of one float", lone_all_reduce, (), 60, None),
        ("fsdp_lite.FSDP step", transformer_step, (64, our_fsdp), 3, 0.30),
        ("FSDP2 step", transformer_step, (64, fsdp2), 1, None),
    ]
    for name, make_step, arguments, steps, target in cases:
        args = make_step, arguments, turns, steps
        show(name, run(take_turns, world_size=2, args=args, timeout=3600)[0], target)
    show("trivial test", trivial_tests(3 * turns), 0.10)
    slowest = max(time_to_a_deadlock_report() for _ in range(3))
    print(f"{'deadlock':<24} reported after {slowest:.2f} s (target about 2 s)")


if __name__ == "__main__":
    main()
