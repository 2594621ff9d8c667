"""A fault of the harness fails one test, and says what it was."""

import os
import re
import sys
import threading
from pathlib import Path

import pytest
import tqdm

from pytest_distgpu._core import environment
from pytest_distgpu._core.messages import Prepare
from pytest_distgpu._launch.template import hazards
from pytest_distgpu._launch.template.handle import Template
from pytest_distgpu._rank.steps import ImportFile


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(Path(__file__).parent / "suites" / "own_faults").run("--distgpu-debug")


def test_a_lease_error_fails_a_test_that_is_marked_only_gpu(run):
    assert run["test_lease"].status == "failed"
    assert "can be written by other users: set DISTGPU_LEASE_DIR" in run["test_lease"].text
    assert run["test_after"].status == "passed"


def test_the_error_that_ended_a_template_is_shown(run):
    test = run["test_template"]
    assert "forked from: ZeroDivisionError: a bug in the template" in test.message
    assert "conftest.py" in "".join(test.sections.values())


def test_the_debug_log_has_the_supervisor_and_the_template(run):
    path = Path(re.search("distgpu: the debug log is (.*)", run.output)[1])
    log = path.read_text()
    path.unlink()
    assert "supervisor: rank 0: AT_GATE" in log
    assert "server: forked" in log
    assert "ZeroDivisionError: a bug in the template" in log


def test_a_step_that_hangs_in_the_template_is_ended_and_located(tmp_path):
    (quick := tmp_path / "quick.py").touch()
    (hangs := tmp_path / "hangs.py").write_text("import time\ntime.sleep(600)")

    def load(file, limit):
        step = ImportFile(str(file), file.stem, "")
        request = Prepare(step, environment.current(), False, "ignore", {}, 0, limit)
        template.channel.send(request)
        return template.await_step(request)

    template = Template.fresh(hash_seed=1)
    try:
        assert load(quick, 120).hazard is None  # it has started
        prepared = load(hangs, 0.5)
    finally:
        template.close()
    assert prepared.spoiled
    assert prepared.hazard.text.endswith(f"took more than 0.5 s at {hangs}:2")


@pytest.mark.world_size(1, device="cpu")  # so that the threads end with the test
@pytest.mark.parametrize("own_code", [False, True])
def test_a_thread_is_harmless_only_if_it_runs_nothing_but_tqdm(own_code):
    entered, leave = threading.Event(), threading.Event()

    def batches():
        entered.set()
        yield leave.wait()

    if own_code:
        thread = threading.Thread(target=list, args=(tqdm.tqdm(batches()),), name="loader")
        thread.start()
        entered.wait()
    else:
        thread = tqdm.TMonitor(tqdm.tqdm, 600)
        while not thread.woken:  # it is in its loop once it has read the time
            os.sched_yield()
    assert hazards.is_harmless(sys._current_frames()[thread.ident]) != own_code
    leave.set()
