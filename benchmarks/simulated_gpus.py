"""What simulated GPUs cost beside the CPU, and how much of torch's shipped suite passes on them.

    python benchmarks/simulated_gpus.py [--only speed|suite] [--turns 60]

The two sides of each speed take turns, so that load on the machine falls on both.
"""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

SUITE = Path(__file__).parents[1] / "tests/pytest_distgpu/simulate/suites/shipped.py"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_distgpu._plugin.entry"]
# Each case that the two sides time, with the ratio that it should not pass.
CASES = {
    "single": ("small single-GPU step", 1.5),
    "cpu_tensors": ("that step on CPU tensors", 1.03),
    "fsdp": ("small FSDP step", 2),
    "test": ("one more 2-rank test", 1.3),
}
SUITE_PASSES = 145

TESTS = """
import os, time, pytest, torch, torch.distributed as dist
from torch import nn
import fsdp_lite
from conftest import record, turn

TURNS = int(os.environ["TURNS"])
LAYER = nn.TransformerEncoderLayer

def transformer(device):
    torch.set_num_threads(1)
    layers = (LAYER(64, 4, 256, dropout=0.0, batch_first=True) for _ in range(8))
    return nn.Sequential(*layers).to(device)

def stepper(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    x, target = torch.randn(2, 8, 32, 64, device=device)

    def step():
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step

@pytest.mark.parametrize("number", range(TURNS))
def test_sum(with_comms, number):
    dist.all_reduce(x := torch.ones(1, device=with_comms.device))
    assert x.item() == 2

@pytest.mark.world_size(1)
@pytest.mark.parametrize("case", ["single", "cpu_tensors"])
def test_step(with_comms, case):
    device = with_comms.device if case == "single" else "cpu"
    step = stepper(transformer(device), device)
    for _ in range(TURNS):
        with turn(case):
            step()

def test_fsdp_step(with_comms):
    policy = fsdp_lite.ModuleWrapPolicy({LAYER})
    model = fsdp_lite.FSDP(transformer(with_comms.device), auto_wrap_policy=policy)
    step = stepper(model, with_comms.device)
    for _ in range(TURNS):
        if with_comms.rank == 0:
            with turn("fsdp"):
                dist.barrier()
                step()
        else:
            dist.barrier()
            step()

@pytest.mark.gpu
def test_streams():
    x = torch.ones(4, device="cuda")
    for _ in range(10):
        began = time.process_time()
        for _ in range(500):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.add_(1)
            torch.cuda.current_stream().wait_stream(side)
        record("streams", (time.process_time() - began) / 500)
"""
CONFTEST = """
import contextlib, os, time, pytest

# Two pytest processes pass a token through named pipes.
mine, other = (os.open(name, os.O_RDWR) for name in os.environ["PIPES"].split())
pid = os.getpid()

def record(name, seconds):
    with open(f"{os.environ['SIDE']}-{name}", "a") as file:
        print(seconds, file=file)

@contextlib.contextmanager
def turn(name):
    os.read(mine, 1)
    began = time.perf_counter()
    yield
    record(name, time.perf_counter() - began)
    time.sleep(0.01)  # for the ranks that are forked ahead of the next test
    os.write(other, b".")

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    timed = os.getpid() == pid and item.originalname == "test_sum"
    with turn("test") if timed else contextlib.nullcontext():
        return (yield)
"""
ENV = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def speed(directory, turns):
    (directory / "test_speed.py").write_text(TESTS)
    (directory / "conftest.py").write_text(CONFTEST)
    sides = {"cpu": "--distgpu-device=cpu", "simulated": "--distgpu-simulate-gpus=2"}
    pipes = []
    for side in sides:
        os.mkfifo(directory / side)
        pipes.append(os.open(directory / side, os.O_RDWR))
    os.write(pipes[0], b".")
    processes = [
        subprocess.Popen(
            [*PYTEST, "-x", option],
            cwd=directory,
            env={**ENV, "SIDE": side, "PIPES": f"{side} {other}", "TURNS": str(turns)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for (side, option), other in zip(sides.items(), reversed(sides), strict=True)
    ]
    if os.wait()[1] or os.wait()[1]:
        for process in processes:
            process.kill()
        sys.exit("".join(process.communicate()[0] for process in processes))

    def times(side, name):
        return [float(line) for line in (directory / f"{side}-{name}").read_text().split()]

    for name, (title, target) in CASES.items():
        cpu, simulated = (times(side, name)[3:] for side in sides)
        ratio = statistics.median(a / b for a, b in zip(simulated, cpu, strict=True))
        print(
            f"{title:<25} CPU {statistics.median(cpu) * 1e3:6.1f} ms, "
            f"simulated {statistics.median(simulated) * 1e3:6.1f} ms: {ratio:.2f} times "
            f"(target {target}: {'met' if ratio <= target else 'MISSED'})"
        )
    streams = times("simulated", "streams")
    first, whole = streams[0], statistics.mean(streams)
    print(
        f"one more stream           {first * 1e6:.0f} us among 500, {whole * 1e6:.0f} us among "
        f"5,000: {whole / first:.2f} times"
    )


def suite(directory):
    (directory / "test_shipped.py").write_text(SUITE.read_text())
    options = ["--distgpu-simulate-gpus=4", "--distgpu-torch-suites", "--distgpu-timeout=60"]
    subprocess.run(
        [*PYTEST, *options, "--junitxml=report.xml", "test_shipped.py"],
        cwd=directory,
        env={**ENV, "BACKEND": "nccl", "WORLD_SIZE": "2", "TEMP_DIR": str(directory)},
        stdout=subprocess.DEVNULL,
    )
    counts = collections.Counter()
    for case in ElementTree.parse(directory / "report.xml").iter("testcase"):
        kind, message = next(((each.tag, each.get("message")) for each in case), ("passed", ""))
        if kind == "skipped":
            kind = "not simulated" if "simulated GPUs" in message else "skipped by torch"
        counts[kind] += 1
        if kind not in ("passed", "skipped by torch"):
            print(f"{kind}: {case.get('name')}: {message.splitlines()[0]}")
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    verdict = "met" if counts["passed"] >= SUITE_PASSES else "MISSED"
    print(f"target of {SUITE_PASSES} passed: {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "suite"])
    parser.add_argument("--turns", type=int, default=60)
    options = parser.parse_args()
    if options.only != "suite":
        with tempfile.TemporaryDirectory() as directory:
            speed(Path(directory), options.turns)
    if options.only != "speed":
        with tempfile.TemporaryDirectory() as directory:
            suite(Path(directory))


if __name__ == "__main__":
    main()
