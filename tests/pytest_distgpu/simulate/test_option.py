"""The option reaches every kind of process, and is refused where it cannot be honest."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"
PLAIN = """
import sys

def test_plain():
    assert not [name for name in sys.modules if "simulate" in name and "distgpu" in name]
"""


@pytest.fixture(scope="module")
def forked(make_suite):
    suite = make_suite(SUITES / "routes").write({"pytest.ini": "[pytest]\ndistgpu_simulate_gpus=2"})
    return suite.run(env={"CUDA_VISIBLE_DEVICES": "0,1"})


@pytest.mark.parametrize(
    "name", ["ranks", "nodes", "run", "script", "spawned_process", "real_gpus_are_not_leased"]
)
def test_ini_option_and_the_fork_route(forked, name):
    assert forked[f"test_{name}"].status == "passed", forked.output


def test_the_count_still_gates_tests(forked):
    assert forked["test_too_few"].status == "skipped"
    assert "needs 3 GPUs, found 2" in forked["test_too_few"].text


def test_the_spawn_route_under_xdist(make_suite):
    options = ["--distgpu-simulate-gpus=2", "--distgpu-start=spawn", "-p", "xdist.plugin", "-n1"]
    done = make_suite(SUITES / "routes").run(*options, "-k", "test_ranks")
    done.assert_all_passed(1)
    assert "1 test on simulated cuda with nccl, start: spawn" in done.output


def test_a_torchrun_suite_on_the_fresh_route(make_suite):
    done = make_suite(SUITES / "torchrun_style.py").run(
        "--distgpu-simulate-gpus=2", "--distgpu-unmarked=2"
    )
    done.assert_all_passed(1)
    assert "start: fresh" in done.output


@pytest.mark.parametrize("count", ["65", "two"])
def test_a_bad_count_is_refused(make_suite, count):
    done = make_suite(PLAIN).run(f"--distgpu-simulate-gpus={count}")
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert f"--distgpu-simulate-gpus is '{count}': use a count from 1 to 64" in done.output


def test_it_cannot_stand_in_for_required_gpus(make_suite):
    done = make_suite(PLAIN).run("--distgpu-simulate-gpus=2", "--distgpu-missing-gpu=fail")
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert "--distgpu-missing-gpu=fail asks for real GPUs" in done.output


def test_an_unknown_torch_is_refused(make_suite):
    older = "import torch\ndel torch.cuda._raw_device_uuid_nvml"
    suite = make_suite({"test_it.py": PLAIN, "older_torch.py": older})
    done = suite.run("-p", "older_torch", "--distgpu-simulate-gpus=2")
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert "which has no torch.cuda._raw_device_uuid_nvml" in done.output


def test_nothing_is_imported_without_the_option(make_suite):
    make_suite(PLAIN).run().assert_all_passed(1)
