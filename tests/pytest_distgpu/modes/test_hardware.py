"""What a mode's hardware is told before each job, and notices from every kind of process."""

from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(Path(__file__).parent / "suites/hardware").run(
        *("--distgpu-simulate-gpus=2", "--distgpu-gpu-memory=1GiB", "--distgpu-reuse"),
        *("-o", "distgpu_allow_races_in=fabric, my.io", "-p", "xdist.plugin", "-n1"),
    )


def test_each_job_gets_its_own_options(run):
    run.assert_all_passed(4)


@pytest.mark.parametrize(
    "text",
    [
        "from a conftest file",
        "from each rank, with {} kept",
        "from a thread of 1",
        "from run()",
    ],
)
def test_a_notice_is_printed_once(run, text):
    assert run.output.splitlines().count(f"distgpu: {text}") == 1, run.output


def test_requirements_are_worked_out_once(run):
    said = [line for line in run.output.splitlines() if "requirements were read" in line]
    assert said == ["distgpu: requirements were read at most 1 time"]
