"""The cost of one more test, beside torch's harnesses and the bare floor, all in one run.

python benchmarks/harness.py [PART ...] [--quick] [--plot docs/speed.svg]
"""

import argparse
import os
import re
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
TORCHMETRICS = "import torchmetrics\n"
TRANSFORMERS = """
import transformers

def with_transformers():
    assert transformers.GPT2Config(n_layer=1).n_layer == 1
    assert issubclass(transformers.GPT2LMHeadModel, torch.nn.Module)
    all_reduce()
"""
PRELOAD = "distgpu_preload=transformers.models.gpt2.modeling_gpt2"
OURS = """
import pytest

@pytest.mark.world_size({size}, device="cpu")
@pytest.mark.parametrize("index", range({count}))
def test(with_comms, index):
    {body}()
"""
THROUGH_RUN = """
import pytest
from pytest_distgpu import run

def work(comms):
    {uses}
    {body}()

@pytest.mark.parametrize("index", range({count}))
def test(index):
    run(work, world_size={size}, device="cpu")
"""
COUNTING = """
import os, pytest

PYTEST = os.getpid()

@pytest.mark.world_size({size}, device="cpu")
@pytest.mark.parametrize("index", range({count}))
def test(with_comms, index):
    {body}()
    if with_comms.rank == 0 and index in (20, {count} - 4):
        for pid in (PYTEST, os.getppid()):
            with open(f"/proc/{{pid}}/stat") as file:
                print("counts:", index, file.read().rpartition(") ")[2])
"""
VALUE_BYTES = 200_000_000
LARGE_FIXTURE = """
import pytest, resource

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

@pytest.fixture(scope="module")
def large():
    baseline = peak()
    yield torch.ones({value_bytes} // 4)
    print("peak above the baseline:", peak() - baseline)

@pytest.mark.world_size({size}, device="cpu")
@pytest.mark.parametrize("index", range({count}))
def test(with_comms, large, index):
    assert large[index] == large[-1] == 1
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
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # else each of the peer's ranks might compile torch
PEER = "MultiProcessTestCase"


def execute(source, command):
    """The whole time, and the moment at which each test ended, and what was printed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        Path(folder, "conftest.py").write_text(CONFTEST)
        began = time.monotonic()
        done = subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True)
        whole = time.monotonic() - began
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return whole, list(map(float, Path(folder, "ends").read_text().split())), done.stdout


def measure(template, count, *options, body="all_reduce", size=2, imports="", uses="pass"):
    """Mean milliseconds from one test's end to the next's, and what the run printed.

    The first two tests pay for loading and are left out. torch's harness loads in every test.
    """
    first = 0 if template is PROCESS_EACH else 1
    fields = {"size": size, "body": body, "uses": uses, "value_bytes": VALUE_BYTES}
    source = BODIES + imports + template.format(count=count + first + 1, **fields)
    command = [sys.executable, "test_it.py"] if template is FLOOR else [*PYTEST, *options]
    ours = template in (OURS, THROUGH_RUN, LARGE_FIXTURE, COUNTING)
    _, ends, printed = execute(source, command + ["-p", "distgpu"] * ours)
    assert len(ends) == count + first + 1
    return (ends[-1] - ends[first]) / count * 1000, printed


def one_more(*arguments, **keywords):
    return measure(*arguments, **keywords)[0]


def table(title, rows, bare=None):
    """Prints each cost, how many times faster than the peer it is, and its ratio to `bare`."""
    print(f"\n{title}")
    for name, cost in rows.items():
        faster = f"{rows[PEER] / cost:8.1f}x faster" if PEER in rows and name != PEER else ""
        ratio = f"{cost / bare:7.2f}x a bare test" if bare and name != PEER else ""
        print(f"  {name:<34}{cost:9.1f} ms{faster}{ratio}", flush=True)
    return rows


def bare_test(scale):
    rows = {
        PEER: one_more(PROCESS_EACH, scale),
        "bare fork (floor)": one_more(FLOOR, 30 * scale),
        "distgpu, fork": one_more(OURS, 50 * scale),
        "distgpu, fresh": one_more(OURS, 50 * scale, "--distgpu-start=fresh"),
        "MultiProcContinuousTest": one_more(CONTINUOUS, 50 * scale),
        "the same, on distgpu": one_more(
            CONTINUOUS, 50 * scale, "-p", "distgpu", "--distgpu-torch-suites"
        ),
        "distgpu, reuse": one_more(OURS, 100 * scale, "--distgpu-reuse"),
    }
    return table("One more 2-rank all-reduce test", rows)


def page_faults(scale):
    """Where a bare test's CPU time goes. These counts hardly move with the machine's load."""
    _, printed = measure(COUNTING, 25 + 25 * scale, "-s")
    lines = [line.split() for line in re.findall(r"counts: (.*)", printed)]
    tests = int(lines[2][0]) - int(lines[0][0])
    tick = 1000 / os.sysconf("SC_CLK_TCK")
    print("\nOne more bare 2-rank test\n  process     page faults   user ms  system ms")
    # By proc_pid_stat(5): minflt, utime and stime, and the same for reaped children.
    own, children = (8, 12, 13), (9, 14, 15)
    for name, line, fields in (("pytest", 0, own), ("template", 1, own), ("2 ranks", 1, children)):
        faults, user, system = (
            (int(lines[line + 2][f]) - int(lines[line][f])) / tests for f in fields
        )
        print(f"  {name:<12}{faults:11.0f}{user * tick:10.1f}{system * tick:11.1f}", flush=True)


def ddp(scale):
    rows = {
        PEER: one_more(PROCESS_EACH, scale, body="ddp"),
        "distgpu, fork": one_more(OURS, 25 * scale, body="ddp"),
        "distgpu, fresh": one_more(OURS, 25 * scale, "--distgpu-start=fresh", body="ddp"),
    }
    table("One more test that builds DDP and steps an optimizer", rows)


def libraries(scale):
    count = 40 * scale
    bare = one_more(OURS, count)
    table("With no library", {"distgpu, marked": bare, "run()": one_more(THROUGH_RUN, count)})
    metrics = {"imports": TORCHMETRICS, "uses": "assert torchmetrics.MeanMetric"}
    rows = {
        PEER: one_more(PROCESS_EACH, 1, **metrics),
        "distgpu, marked": one_more(OURS, count, **metrics),
        "run()": one_more(THROUGH_RUN, count, **metrics),
    }
    table("With torchmetrics imported", rows, bare)
    models = {"imports": TRANSFORMERS, "body": "with_transformers"}
    rows = {
        PEER: one_more(PROCESS_EACH, 1, **models),
        "run(), with distgpu_preload": one_more(THROUGH_RUN, count, "-o", PRELOAD, **models),
    }
    table("With a function that uses transformers", rows, bare)


def large_value(scale):
    bare = one_more(OURS, 40 * scale)
    cost, printed = measure(LARGE_FIXTURE, 40 * scale, "-s")
    table(f"With a module fixture of {VALUE_BYTES / 1e6:.0f} MB", {"distgpu": cost}, bare)
    peak = int(re.search(r"peak above the baseline: (\d+)", printed)[1])
    print(f"  pytest's peak above its baseline is {peak / VALUE_BYTES:.2f}x the value")
    print("  that includes the value file, and each rank holds one more copy")


def whole_run(scale):
    ours = BODIES + OURS.format(size=2, count=1, body="all_reduce")
    pairs = [
        (
            execute(ours, [*PYTEST, "-p", "distgpu"])[0],
            execute(BODIES + "def test(): pass", PYTEST)[0],
        )
        for _ in range(scale + 2)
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


PARTS = {
    "bare": bare_test,
    "faults": page_faults,
    "ddp": ddp,
    "libraries": libraries,
    "large": large_value,
    "whole": whole_run,
    "sizes": by_size,
}
PLOTTED = ("bare", "whole", "sizes")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; else all")
    parser.add_argument("--quick", action="store_true", help="fewer tests, more noise")
    parser.add_argument("--plot", metavar="FILE", help=f"also runs {', '.join(PLOTTED)}")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    chosen = {*(arguments.parts or PARTS), *(PLOTTED if arguments.plot else ())}
    scale = 1 if arguments.quick else 3
    measured = {name: part(scale) for name, part in PARTS.items() if name in chosen}
    if arguments.plot:
        plot(arguments.plot, *(measured[name] for name in PLOTTED))
