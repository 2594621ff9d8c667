"""xdist, and GPUs that its workers share."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"

XDIST = ("-p", "pytest_distgpu._plugin.entry", "-p", "xdist.plugin")


@pytest.mark.parametrize(
    "args",
    [
        "-n2 --dist=load",
        # loadscope and loadfile have this one's scheduler, and ci/test runs under loadfile.
        "-nauto --maxprocesses=2 --dist=loadgroup --distgpu-start=fresh",
        "-n2 --dist=worksteal",
        "-n2 --dist=each",
    ],
)
def test_one_report_for_each_test(make_suite, args):
    run = make_suite(SUITES / "for_workers.py").run(*XDIST, *args.split())
    copies = 2 if "each" in args else 1
    assert set(Counter((r["nodeid"], r["when"]) for r in run.reports).values()) == {copies}
    assert Counter(run.statuses.values()) == {"passed": 6, "failed": 1}, run.output
    assert f"rank 1 failed at test_it.py:{run.line('assert')}" in run.output
    assert "said 1" in run.output
    route = "fresh" if "fresh" in args else "fork"
    assert f"distgpu: 7 tests on cpu with gloo, start: {route}" in run.output


def test_workers_never_hold_the_same_gpu(make_suite):
    suite = make_suite(SUITES / "eight_gpus")
    suite.env.pop("CUDA_VISIBLE_DEVICES", None)
    run = suite.run(*XDIST, "-n3")
    assert Counter(run.statuses.values()) == {"passed": 15, "skipped": 1}, run.output
    held = map(json.loads, (suite.path / "held").read_text().splitlines())
    for (gpus, began, ended), (others, start, end) in itertools.combinations(held, 2):
        assert ended <= start or end <= began or not set(gpus) & set(others)
