"""The suite that ships in torch's wheel, on torch's own launcher and on ours.

Both run the same tests, in one pytest run each. The whole takes about 25 minutes on torch's.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITE = """
from torch.testing._internal.distributed import distributed_test


class TestGloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""
CONFTEST = """
import json, os, random

results = {{}}


def pytest_collection_modifyitems(items):
    global total
    if {sample}:
        chosen = random.Random({seed}).sample(items, min({sample}, len(items)))
        items[:] = [item for item in items if item in chosen]
    total = len(items)


def pytest_runtest_logreport(report):
    name = report.nodeid.rpartition("::")[2]
    outcome, seconds = results.get(name, ("passed", 0))
    if report.failed or outcome == "passed":
        outcome = report.outcome
    results[name] = outcome, seconds + report.duration
    if report.when == "teardown":
        with open(int(os.environ["RESULTS_FD"]), "w", closefd=False) as pipe:
            print(json.dumps([total, name, *results[name]]), file=pipe)
"""
LAUNCHERS = {"ours": ["-p", "pytest_distgpu._plugin.entry", "--distgpu-torch-suites"], "torch": []}


def run(directory, launcher):
    """The wall time of the whole pytest run, and each test's outcome and time."""
    reader, writer = os.pipe()
    variables = {
        "BACKEND": "gloo",
        "WORLD_SIZE": "3",
        "TEMP_DIR": str(directory),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "RESULTS_FD": str(writer),
    }
    command = [sys.executable, "-m", "pytest", "-q", *LAUNCHERS[launcher]]
    tests = {}
    with tempfile.TemporaryFile("w+") as log, open(reader) as results:
        began = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            pass_fds=[writer],
        )
        os.close(writer)
        for total, name, outcome, seconds in map(json.loads, results):
            tests[name] = outcome, seconds
            print(
                f"{launcher} {len(tests)}/{total} {seconds:6.2f} s {outcome:7} {name}", flush=True
            )
        code = process.wait()
        wall = time.perf_counter() - began
        if code:
            log.seek(0)
            print(log.read())
    if code not in (0, 1) or not tests:
        sys.exit(f"{launcher}: pytest ended with status {code} after {len(tests)} tests")
    return wall, tests


def describe(launcher, wall, tests, slowest):
    times = collections.defaultdict(list)
    for outcome, seconds in tests.values():
        times[outcome].append(seconds)
    parts = (
        f"{len(each)} {outcome} in {sum(each):.1f} s" for outcome, each in sorted(times.items())
    )
    print(f"{launcher}: {wall:.1f} s for the whole run; {', '.join(parts)}")
    for name in sorted(tests, key=lambda name: -tests[name][1])[:slowest]:
        print(f"  {tests[name][1]:6.2f} s  {name}")


def compare(runs):
    (our_wall, ours), (their_wall, theirs) = runs["ours"], runs["torch"]
    our_sum, their_sum = (sum(s for _, s in tests.values()) for tests in (ours, theirs))
    print(f"whole run: {their_wall / our_wall:.1f}x faster")
    print(f"tests alone: {their_sum / our_sum:.1f}x faster")
    different = []
    for name in sorted(ours.keys() | theirs.keys()):
        our, their = (tests.get(name, ["not run"])[0] for tests in (ours, theirs))
        if our != their:
            different.append(f"{name}: {our} on ours, {their} on torch's")
    if different:
        sys.exit("\n".join(["outcomes differ:", *different]))
    print(f"the same outcome for each of {len(ours)} tests")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=0, help="this many tests, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(LAUNCHERS), help="run one launcher alone")
    parser.add_argument("--slowest", type=int, default=0, help="list this many tests of each run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "test_gloo.py").write_text(SUITE)
        (directory / "conftest.py").write_text(CONFTEST.format(**vars(options)))
        launchers = [options.only] if options.only else LAUNCHERS
        runs = {launcher: run(directory, launcher) for launcher in launchers}
    for launcher, (wall, tests) in runs.items():
        describe(launcher, wall, tests, options.slowest)
    if not options.only:
        compare(runs)


if __name__ == "__main__":
    main()
