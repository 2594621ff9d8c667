"""Runs the GPU tests on shared NCCL, compares predictions with a GPU, and times one more test."""

import argparse
import os
import signal
import statistics
import sys
import time

import pytest

from pytest_distgpu._launch.devices import inventory

from . import predictions
from .runs import Runs

# Each needs no package but torch and pytest.
GPU_TESTS = (
    "examples/test_first.py",
    "examples/test_parity.py",
    "examples/test_pipeline.py",
    "examples/test_recording.py",
    "examples/test_tensor_parallel.py",
    "tests/fsdp_lite/training/test_collectives.py",
    "tests/fsdp_lite/training/test_no_sync.py",
    "tests/pytest_distgpu/check/test_on_any_device.py",
)
# Seconds, counted from the script's start. What one part leaves over, the next may use.
BUDGETS = {"tests": 140, "models": 220, "cost": 70}


def run_tests(runs, budget, keyword):
    results = runs.pytest(budget, *GPU_TESTS, "-k", keyword, "--distgpu-reuse", cores_each=4)
    print(results.ending)
    return results.code == 0 and "on cuda" in results.output.replace("simulated ", "")


def compare_models(runs, budget, keyword):
    programs = [
        (suite, name, effect)
        for suite, predicted in predictions.by_suite().items()
        for name, effect in predicted.items()
        if keyword in name
    ]
    programs.sort(key=lambda program: "hangs" not in program[2])  # the slowest start first
    ids = [f"{suite}::{name}" for suite, name, _ in programs]
    results = runs.programs(budget, [*ids, predictions.CUDA_ERRORS, "-k", keyword])
    predicted = {name: effect for _, name, effect in programs}
    predicted |= {name: "passes" for name in results.messages if name not in predicted}
    errors = predictions.errors()
    rows = [
        predictions.Row(name, effect, results.messages.get(name), errors.get(name, ""))
        for name, effect in predicted.items()
    ]
    rows.sort(key=lambda row: row.name)
    completed = results.code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if not completed:
        print(results.ending)
    print(predictions.table(rows))
    print(predictions.share(rows, "the simulator" if runs.simulated else "the hardware"))
    return completed and all(row.agrees is not False for row in rows)


def time_tests(runs, budget, keyword):
    cases = {
        "MultiProcessTestCase": ("ci/on_gpu/peer.py",),
        "fresh ranks": ("ci/on_gpu/cost.py",),
        "reused ranks": ("ci/on_gpu/cost.py", "--distgpu-reuse"),
    }
    costs, end = {}, time.monotonic() + budget
    for name, arguments in cases.items():
        results = runs.pytest(end - time.monotonic(), *arguments)
        if results.code:
            print(results.ending)
            return False
        # Only the first of our four tests loads torch. The peer has one, since each of its does.
        costs[name] = statistics.median(results.seconds[-3:])
        ratio = costs["MultiProcessTestCase"] / costs[name]
        print(f"{name:<22}{costs[name] * 1000:>9,.0f} ms {ratio:>8.1f} times as fast")
    return True


STAGES = {
    "tests": ("The GPU tests", run_tests),
    "models": ("Predicted and observed", compare_models),
    "cost": ("One more 2-rank test", time_tests),
}


def main():
    parser = argparse.ArgumentParser("ci/gpu", description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="try this script on simulated GPUs")
    parser.add_argument("--only", choices=STAGES, action="append", help="run only this part")
    parser.add_argument("-k", default="", help="run only the tests and programs with this word")
    parser.add_argument("--log", type=argparse.FileType("w"), help="keep pytest's output here")
    options = parser.parse_args()
    began = end = time.monotonic()
    # A shell's background job ignores SIGINT, and would pass that on to the runs that we stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if options.simulate:
        print("These GPUs are simulated: nothing below says anything of real ones.")
    elif not (machine := inventory.take()).gpus or "nccl" not in machine.backends:
        lack = "no NCCL" if machine.gpus else machine.gpu_problem or "no GPU"
        sys.exit(f"ci/gpu needs a GPU and NCCL, and found: {lack}. ci/test needs neither.")
    else:
        import torch

        print(f"GPUs: {len(machine.gpus)}; torch {torch.__version__}; cores: {os.cpu_count()}")
    failed = []
    for name in options.only or STAGES:
        title, stage = STAGES[name]
        print(f"\n== {title}", flush=True)
        end += BUDGETS[name]
        if not stage(Runs(options.simulate, options.log), end - time.monotonic(), options.k):
            failed.append(name)
    verdict = f"failed: {', '.join(failed)}" if failed else "passed"
    print(f"\nci/gpu {verdict}, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
