"""The suite that ships in torch's wheel, on torch's own launcher and on ours.

Both run the same tests, in one pytest run each. The whole takes about 25 minutes on torch's.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

SUITE = """
from torch.testing._internal.distributed import distributed_test


class TestGloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""
SAMPLER = """
import random


def pytest_collection_modifyitems(items):
    if {sample}:
        chosen = random.Random({seed}).sample(items, min({sample}, len(items)))
        items[:] = [item for item in items if item in chosen]
"""
LAUNCHERS = {"ours": ["--distgpu-torch-suites"], "torch": []}


def run(directory, launcher):
    """The wall time of the whole pytest run, and each test's outcome and time."""
    report = directory / f"{launcher}.xml"
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *LAUNCHERS[launcher]]
    variables = {
        "BACKEND": "gloo",
        "WORLD_SIZE": "3",
        "TEMP_DIR": str(directory),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_distgpu._plugin.entry",
    }
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - began
    if done.returncode:
        print(done.stdout, done.stderr, sep="\n")
    tests = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "skipped" if "skipped" in tags else "passed"
        outcome = "failed" if tags & {"failure", "error"} else outcome
        tests[case.get("name")] = outcome, float(case.get("time"))
    return seconds, tests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=0, help="this many tests, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(LAUNCHERS), help="run one launcher alone")
    parser.add_argument("--slowest", type=int, default=0, help="list this many tests of each run")
    options = parser.parse_args()
    walls, sums, outcomes = {}, {}, {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "test_gloo.py").write_text(SUITE)
        (directory / "conftest.py").write_text(SAMPLER.format(**vars(options)))
        for launcher in [options.only] if options.only else LAUNCHERS:
            walls[launcher], tests = run(directory, launcher)
            sums[launcher] = sum(seconds for _, seconds in tests.values())
            outcomes[launcher] = {test: outcome for test, (outcome, _) in tests.items()}
            counts = sorted(collections.Counter(outcomes[launcher].values()).items())
            print(
                f"{launcher}: {', '.join(f'{count} {outcome}' for outcome, count in counts)} "
                f"in {walls[launcher]:.1f} s, {sums[launcher]:.1f} s of it in tests",
                flush=True,
            )
            for test in sorted(tests, key=lambda test: -tests[test][1])[: options.slowest]:
                print(f"  {tests[test][1]:6.2f} s  {test}")
    if not options.only:
        print(f"whole run: {walls['torch'] / walls['ours']:.1f}x faster")
        print(f"tests alone: {sums['torch'] / sums['ours']:.1f}x faster")
        if different := sorted(outcomes["ours"].items() ^ outcomes["torch"].items()):
            sys.exit(f"outcomes differ: {different}")
        print("the same outcome for every test")


if __name__ == "__main__":
    main()
