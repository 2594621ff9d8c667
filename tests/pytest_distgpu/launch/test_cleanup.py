"""Nothing is left behind, however pytest ends."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

SUITES = Path(__file__).parent / "suites"


def survivors(pids):
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    alive = []
    # An orphan may stay a zombie, where process 1 reaps nothing.
    for _ in range(200):
        alive = []
        for process in psutil.wait_procs(processes, timeout=0.1)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not alive:
            break
    for process in alive:
        process.kill()
    return alive


@pytest.mark.parametrize(
    "number, args",
    [
        (signal.SIGINT, ()),
        (signal.SIGTERM, ()),
        (signal.SIGKILL, ()),
        (signal.SIGKILL, ("--distgpu-start=fresh",)),
    ],
)
def test_a_signal_to_pytest(make_suite, tmp_path, number, args):
    suite = make_suite(SUITES / "family.py")
    os.mkfifo(suite.path / "pids")
    process = suite.start(*args, f"--basetemp={suite.path / 'base'}", env={"TMPDIR": str(tmp_path)})
    pids = (suite.path / "pids").read_text().split()
    assert survivors((suite.path / "ended").read_text().split()) == []
    (directory,) = tmp_path.glob("dgpu-*")
    assert directory.stat().st_mode & 0o777 == 0o700
    process.send_signal(number)
    run = suite.finish(process)
    assert run.code == (pytest.ExitCode.INTERRUPTED if number == signal.SIGINT else -number)
    assert survivors(pids) == []
    assert list(tmp_path.glob("dgpu-*")) == []


def test_a_killed_worker_takes_its_ranks_with_it(make_suite):
    suite = make_suite(SUITES / "family.py")
    os.mkfifo(suite.path / "pids")
    process = suite.start("-p", "xdist.plugin", "-n1", "-k", "not ends", cold=True)
    pids = (suite.path / "pids").read_text().split()
    (worker,) = psutil.Process(process.pid).children()
    worker.kill()
    assert survivors(pids) == []
    run = suite.finish(process)
    assert "crashed while running" in run["test_hangs"].text
    assert run["test_after"].status == "passed"


@pytest.fixture(scope="module")
def counts(make_suite):
    run = make_suite(SUITES / "counted").run()
    assert len(run.tests) == 60
    return [json.loads(line) for line in (run.path / "counts").read_text().splitlines()]


@pytest.mark.parametrize(
    "column", range(3), ids=["pytest's descriptors", "template's descriptors", "processes"]
)
def test_resources_stay_flat(counts, column):
    values = [row[column] for row in counts]
    # The least of several, since the next test's ranks are being forked meanwhile.
    assert min(values[-21:-1]) == min(values[:20])
