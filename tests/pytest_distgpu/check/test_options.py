"""Turning the check off, a torch that it cannot attach to, and jitter, through pytest."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

SUITES = Path(__file__).parent / "suites"
MISMATCHES = SUITES / "silent_mismatch.py"


@pytest.mark.world_size(2, device="cpu", check=False)
def test_the_mark_turns_the_check_off(with_comms, rank):
    dist.all_reduce(x := torch.ones([(2, 3), (3, 2)][rank]))
    assert x.sum() == 12


def test_with_the_check_off_a_rank_that_leaves_is_still_noticed(failure):
    report = failure(lambda comms: comms.rank or dist.barrier(), check=False)
    assert "by peer" in report.summary


def test_run_takes_check_too():
    def body(comms):
        dist.all_reduce(x := torch.ones([(2, 3), (3, 2)][comms.rank]))
        return x.sum().item()

    assert run(body, world_size=2, device="cpu", check=False) == [12, 12]


def test_the_option_turns_the_check_off(make_suite):
    suite = make_suite({"test_it.py": MISMATCHES})
    suite.run("--distgpu-device=cpu", "--distgpu-no-check").assert_all_passed(3)


def test_a_torch_that_it_cannot_attach_to_is_reported_once(make_suite):
    old_torch = """
        import torch.distributed
        del torch.distributed.ProcessGroup.unbox
    """
    suite = make_suite({"test_it.py": MISMATCHES, "conftest.py": old_torch})
    result = suite.run("--distgpu-device=cpu")
    assert list(result.statuses.values()) == ["passed", "passed", "failed"]
    assert result.output.count("collectives are not checked on this torch") == 1
    assert "record_collectives() cannot work on this torch" in result["test_recording"].message


def test_jitter_finds_a_missing_barrier_and_prints_the_command_that_repeats_it(make_suite):
    suite = make_suite(
        {
            "test_race.py": SUITES / "missing_barrier.py",
            "test_schedule.py": SUITES / "jitter_schedule.py",
        }
    )

    def delays():
        return [(suite.path / f"delays-{rank}").read_text() for rank in range(2)]

    first = suite.run("--distgpu-device=cpu", "--distgpu-jitter=7")
    failed = [name for name, status in first.statuses.items() if status != "passed"]
    assert failed
    assert all(name.endswith("missing]") for name in failed), first.output
    command = shlex.split(first[failed[0]].text.rpartition("Repeat with: ")[2])
    assert command == ["pytest", f"test_race.py::{failed[0]}", "--distgpu-jitter=7"]

    # Whether a race is lost again depends on the machine's load. The delays do not.
    schedule = delays()
    assert schedule[0] != schedule[1]
    again = suite.run(*command[1:], "test_schedule.py", "--distgpu-device=cpu")
    assert list(again.tests) == [failed[0], "test_schedule"]
    assert delays() == schedule


def test_reports_point_into_the_file_of_the_test(make_suite):
    # A directory of this name does not make the test a part of torch.
    suite = make_suite({"torch/test_it.py": MISMATCHES})
    pytest_itself = [Path(sys.executable).with_name("pytest")]
    test = suite.run("-k", "0", "--distgpu-device=cpu", command=pytest_itself)["test_silent[0]"]
    assert test.message.startswith("collective mismatch in the shape of all_reduce")
    assert "rank 1  all_reduce(float32[3, 2], SUM)  [3, 2]  torch/test_it.py:12" in test.text
