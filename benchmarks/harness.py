"""The cost of one more test, beside torch's harnesses and the bare floor, all in one run.

python benchmarks/harness.py [--quick] [--plot docs/speed.svg]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BODIES = """
import torch, torch.distributed as dist

def all_reduce():
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == dist.get_world_size()

def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
"""
OURS = """
import pytest

@pytest.mark.world_size({size}, device="cpu")
@pytest.mark.parametrize("index", range({count}))
def test(with_comms, index):
    {body}()
"""
PROCESS_EACH = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class Test(MultiProcessTestCase):
    world_size = {size}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

def check(self):
    store = dist.FileStore(self.file_name, self.world_size)
    dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
    {body}()

for index in range({count}):
    setattr(Test, f"test_{{index}}", check)
"""
CONTINUOUS = """
from torch.testing._internal import common_distributed

def check(self):
    {body}()

class Base(common_distributed.MultiProcContinuousTest):
    world_size = {size}
    backend_str = classmethod(lambda cls: "gloo")

Test = type("Test", (Base,), {{f"test_{{index}}": check for index in range({count})}})
del Base
"""
FLOOR = """
import gc, os, tempfile, time

gc.freeze()
with tempfile.TemporaryDirectory() as folder, open("ends", "w") as ends:
    for index in range({count}):
        for rank in range({size}):
            if os.fork() == 0:
                torch.set_num_threads(1)
                store = dist.FileStore(f"{{folder}}/{{index}}", {size})
                dist.init_process_group("gloo", store=store, rank=rank, world_size={size})
                {body}()
                dist.destroy_process_group()
                os._exit(0)
        assert not any(os.wait()[1] for _ in range({size}))
        print(time.monotonic(), file=ends, flush=True)
"""
CONFTEST = """
import time

def pytest_runtest_logfinish():
    with open("ends", "a") as ends:
        print(time.monotonic(), file=ends)
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
ENV = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GLOO_SOCKET_IFNAME": "lo"}
PEER = "MultiProcessTestCase"


def execute(source, command):
    """The whole time, and the moment at which each test ended."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        Path(folder, "conftest.py").write_text(CONFTEST)
        began = time.monotonic()
        done = subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True)
        whole = time.monotonic() - began
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return whole, list(map(float, Path(folder, "ends").read_text().split()))


def one_more(template, count, *options, body="all_reduce", size=2):
    """Mean milliseconds from one test's end to the next's. The first two pay for loading."""
    source = BODIES + template.format(size=size, count=count + 2, body=body)
    command = [sys.executable, "test_it.py"] if template is FLOOR else [*PYTEST, *options]
    ends = execute(source, command + ["-p", "distgpu"] * (template is OURS))[1]
    assert len(ends) == count + 2
    return (ends[-1] - ends[1]) / count * 1000


def table(title, rows):
    print(f"\n{title}")
    for name, cost in rows.items():
        print(f"  {name:<26}{cost:9.1f} ms{rows[PEER] / cost:8.1f}x", flush=True)
    return rows


def per_test(scale):
    trivial = {
        PEER: one_more(PROCESS_EACH, 2 * scale),
        "bare fork (floor)": one_more(FLOOR, 50 * scale),
        "distgpu, fork": one_more(OURS, 50 * scale),
        "distgpu, fresh": one_more(OURS, 50 * scale, "--distgpu-start=fresh"),
        "MultiProcContinuousTest": one_more(CONTINUOUS, 50 * scale),
        "distgpu, reuse": one_more(OURS, 100 * scale, "--distgpu-reuse"),
    }
    table("One more 2-rank all-reduce test, and how many times faster than the peer", trivial)
    ddp = {
        PEER: one_more(PROCESS_EACH, scale, body="ddp"),
        "distgpu, fork": one_more(OURS, 25 * scale, body="ddp"),
        "distgpu, fresh": one_more(OURS, 25 * scale, "--distgpu-start=fresh", body="ddp"),
    }
    table("One more test that builds DDP and steps an optimizer", ddp)
    return trivial


def whole_run(scale):
    ours = BODIES + OURS.format(size=2, count=1, body="all_reduce")
    pairs = [
        (
            execute(ours, [*PYTEST, "-p", "distgpu"])[0],
            execute(BODIES + "def test(): pass", PYTEST)[0],
        )
        for _ in range(2 * scale + 1)
    ]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"\nA whole run of one test: {ours:.2f} s, {ours / plain:.2f}x a plain one ({plain:.2f} s)"
    )
    return ours / plain


def by_size(scale):
    print("\nOne more test, by world size\n  ranks   distgpu     floor   ratio")
    costs = {}
    for size in (2, 4, 8, 16, 32):
        count = max(32 // size, 2) * scale
        ours, floor = costs[size] = [one_more(kind, count, size=size) for kind in (OURS, FLOOR)]
        print(f"  {size:5}{ours:7.0f} ms{floor:7.0f} ms{ours / floor:8.2f}", flush=True)
    return costs


def plot(path, trivial, whole, sizes):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), width_ratios=(3, 2))
    colours = ["tab:blue" if "distgpu" in name else "tab:gray" for name in trivial]
    bars = left.barh(list(trivial), list(trivial.values()), color=colours, log=True)
    labels = [f"{cost:,.0f} ms, {trivial[PEER] / cost:,.0f}x" for cost in trivial.values()]
    left.bar_label(bars, labels, padding=3)
    left.invert_yaxis()
    left.set(title="One more 2-rank test", xlim=(0.5, trivial[PEER] * 12))
    left.set_xlabel(f"ms (a whole run of one test: {whole:.2f}x a plain pytest run)")
    for index, (name, colour) in enumerate([("distgpu", "tab:blue"), ("floor", "tab:gray")]):
        right.loglog(
            list(sizes), [c[index] for c in sizes.values()], "o-", color=colour, label=name
        )
    right.set(title="By world size", xlabel="ranks", ylabel="ms")
    right.set_xticks(list(sizes), list(map(str, sizes)))
    right.set_xticks([], minor=True)
    right.legend()
    figure.tight_layout()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer tests, more noise")
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    scale = 1 if arguments.quick else 3
    measured = per_test(scale), whole_run(scale), by_size(scale)
    if arguments.plot:
        plot(arguments.plot, *measured)
