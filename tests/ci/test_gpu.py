"""`ci/gpu`: its logic, on simulated GPUs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from ci.on_gpu import main, predictions, runs  # noqa: E402


def test_without_a_gpu_it_says_so(make_suite):
    env = {**os.environ, "PYTHON": make_suite({}).python(), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([ROOT / "ci" / "gpu"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "ci/gpu needs a GPU and NCCL, and found: no GPU" in done.stderr


def test_every_part_runs_on_simulated_gpus(make_suite, monkeypatch, capsys, tmp_path):
    for name in [name for name in os.environ if name.startswith("PYTEST")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "executable", make_suite({}).python(dynamo=True))
    log = tmp_path / "log"
    monkeypatch.setattr(sys, "argv", ["ci/gpu", "--simulate", "-k", "first", f"--log={log}"])
    with pytest.raises(SystemExit) as ended:
        main.main()
    said = capsys.readouterr().out
    assert not ended.value.code, said
    rows = [line.split() for line in said.splitlines()]
    assert ["a_first_reply_stays_open[wrong]", "hangs", "hangs", "agrees"] in [r[:4] for r in rows]
    assert "We agree with the simulator on " in said and "programs (100%)" in said
    assert "on simulated cuda" in said
    assert ["reused", "ranks"] in [row[:2] for row in rows]
    assert "Calls of rank 0:" in log.read_text()


@pytest.mark.parametrize(
    "predicted, observed, agrees",
    [
        ("hangs", "timed out after 25 s: rank 0 still running at it.py:3", True),
        ("hangs", "", False),
        ("raises or hangs", "rank 0: DistBackendError: NCCL error: internal error", True),
        ("raises", "ranks 0-1: ValueError: Cannot use ReduceOp.BAND\nin a traceback", True),
        ("raises", "rank 0: killed by SIGSEGV", False),
        ("raises", predictions.SKIPPED, None),
        ("wrong data", "rank 1: assert 1.0 == 2", True),
        ("wrong data", "rank 1: RuntimeError: no", False),
        ("passes", "", True),
        ("may hang", "", None),
        ("races", "", None),
        ("may hang", None, False),
    ],
)
def test_agreement(predicted, observed, agrees):
    assert predictions.Row("it", predicted, observed).agrees is agrees


def test_another_error_than_the_predicted_one_differs():
    assert predictions.Row("it", "raises", "rank 0: NameError: x", "contiguous").agrees is False


def test_the_share_leaves_out_what_a_run_cannot_refute():
    rows = [predictions.Row("it", effect, "") for effect in ("passes", "hangs", "races")]
    assert predictions.share(rows, "it").startswith("We agree with it on 1 of 2 programs (50%). 1 ")


def test_every_prediction_is_of_a_program_that_exists(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert Path(predictions.CUDA_ERRORS).exists()
    for suite, predicted in predictions.by_suite().items():
        source = Path(suite).read_text()
        assert all(f"def {name.partition('[')[0]}(" in source for name in predicted)
        assert {"raises or hangs", "raises", "races"} <= set(predicted.values())


def test_no_two_programs_have_one_name(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = [name for predicted in predictions.by_suite().values() for name in predicted]
    assert len(set(names)) == len(names)


OVERSTAYING = """
import time
def test_quick(): pass
def test_slow(): time.sleep(600)
"""
TELLING = """
import os
def pytest_runtest_logstart(nodeid):
    if "slow" in nodeid and "PYTEST_XDIST_WORKER" not in os.environ:
        open("started", "w").close()
"""


def test_workers_that_overstay_are_stopped_and_what_ran_is_reported(monkeypatch, tmp_path):
    (tmp_path / "test_it.py").write_text(OVERSTAYING)
    (tmp_path / "conftest.py").write_text(TELLING)

    def wait_once_started(process, budget, wait=runs._wait):
        while process.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        return wait(process, budget)

    for name in [name for name in os.environ if name.startswith("PYTEST")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)  # one worker
    monkeypatch.setattr(runs, "_wait", wait_once_started)
    monkeypatch.chdir(tmp_path)
    results = runs.Runs(simulated=False).programs(1, ["test_it.py"])
    assert results.output.endswith("stopped after 1 s")
    assert (results.code, results.messages) == (2, {"test_quick": ""}), results.output
