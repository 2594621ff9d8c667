"""What ranks are given on a machine with GPUs, and for how long."""

from pathlib import Path

import pytest

from pytest_distgpu._launch.devices import nccl
from pytest_distgpu._launch.devices.choice import Placement

SUITE = Path(__file__).parent / "suites" / "leased"


@pytest.fixture(scope="module")
def run(make_suite):
    suite = make_suite(SUITE)
    suite.env = {name: value for name, value in suite.env.items() if not name.startswith("NCCL_")}
    return suite.run("--distgpu-reuse", "--distgpu-missing-gpu=share", "--distgpu-backend= NCCL")


@pytest.mark.parametrize(
    "name", ["test_other_size", "test_plain", "test_nccl_variables", "test_gate", "test_shared"]
)
def test_passes(run, name):
    assert run[name].status == "passed", run[name].text


def test_kept_ranks_keep_their_lease(run):
    first, second = ((run.path / f"{turn}-0").read_text() for turn in ("first", "second"))
    assert first == second and first.count(".ticket") == 1


def test_the_summary_says_that_gpus_were_shared(run):
    assert "distgpu: 5 tests on cuda with nccl" in run.output
    assert "distgpu: the ranks of 1 test shared GPUs" in run.output


def test_unusable_gpus_leave_plain_tests_on_gloo_and_the_summary_says_why(make_suite):
    run = make_suite(SUITE).run("-k", "first or gate", env={"GPU_PROBLEM": "driver too old"})
    assert run.statuses == {"test_kept[first]": "passed", "test_gate": "skipped"}
    assert "needs 2 GPUs, found 0 (driver too old)" in run["test_gate"].text
    assert "1 test on cpu with gloo" in run.output
    assert "has a GPU driver, but no GPU was used: driver too old" in run.output


WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}


def test_the_users_nccl_settings_win():
    given = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_DEBUG": "INFO", **dict.fromkeys(WATCHDOG, "3")}
    assert nccl.variables(Placement("cuda", "nccl", 2), 0, True, given) == {}


def test_ranks_on_several_machines_or_on_cpu_get_only_the_watchdogs_defaults():
    assert nccl.variables(Placement("cuda", "nccl", 2), 0, False, {}) == WATCHDOG
    assert nccl.variables(Placement("cpu", "gloo", 0), 0, True, {}) == WATCHDOG
