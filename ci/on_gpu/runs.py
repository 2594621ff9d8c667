"""Runs pytest on shared or simulated GPUs within a time budget, and reads its results."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from .predictions import SKIPPED

_WORKERS = 8
_TO_END = 15  # seconds for an interrupted pytest to report


@dataclass
class Results:
    code: int
    output: str
    messages: dict  # by each test's name: its failure's message, SKIPPED, or "" for a pass
    seconds: list

    @property
    def ending(self):
        return self.output[-6000:] if self.code else "\n".join(self.output.splitlines()[-8:])


@dataclass
class Runs:
    simulated: bool
    log: TextIO | None = None  # it gets each run's whole output

    def programs(self, budget, ids):
        """Runs the programs of our models. On real GPUs the check is off, so that NCCL decides."""
        unchecked = [] if self.simulated else ["--distgpu-no-check"]
        options = [*unchecked, "--distgpu-backend=nccl", "--short-limit", "--maxschedchunk=1"]
        return self.pytest(budget, *ids, *options, cores_each=2)

    def pytest(self, budget, *arguments, cores_each=0):
        """With `cores_each`, tests run side by side, on a worker for each so many cores."""
        plugins = ["pytest_distgpu._plugin.entry", "xdist.plugin", "ci.on_gpu.plugin"]
        gpus = "--distgpu-simulate-gpus=4" if self.simulated else "--distgpu-missing-gpu=share"
        workers = min(_WORKERS, os.cpu_count() // cores_each) if cores_each else 0
        if workers == 1 and self.simulated:
            workers = 0
        with tempfile.TemporaryDirectory() as folder:
            report, log = Path(folder, "report.xml"), Path(folder, "log")
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            command += [f"-p{plugin}" for plugin in plugins]
            command += [gpus, f"-n{workers}", f"--junitxml={report}", *arguments]
            env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "DISTGPU_LEASE_DIR": f"{folder}/leases"}
            with log.open("w") as file:
                process = subprocess.Popen(
                    command, env=os.environ | env, stdout=file, stderr=file, start_new_session=True
                )
            # Simulated GPUs are as slow as the cores are busy, and cost nothing to keep.
            overran = _wait(process, None if self.simulated else budget)
            output = log.read_text(errors="replace") + f"\nstopped after {budget:.0f} s" * overran
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if self.log:
            print(output, file=self.log, flush=True)
        cases = [case for case in cases if case.get("name")]
        messages = {case.get("name"): _message(case) for case in cases}
        seconds = [float(case.get("time")) for case in cases]
        return Results(process.returncode, output, messages, seconds)


def _wait(process, budget):
    """Returns whether the process had to be stopped.

    Signals go to its whole group: xdist writes no report while a worker is still in a test.
    """
    try:
        process.wait(budget)
        return False
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TO_END)
        return True
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _message(case):
    if case.find("skipped") is not None:
        return SKIPPED
    failure = next((part for part in case if part.tag in ("failure", "error")), None)
    return "" if failure is None else failure.get("message") or "failed"
