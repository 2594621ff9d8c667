"""The processes that a test starts have the simulated GPUs, are checked, and end with the test."""

from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "suites/children"


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(SUITE).run("test_it.py", "--distgpu-simulate-gpus=4", "-rA")


@pytest.fixture(scope="module")
def launched(make_suite):
    options = ["test_launchers.py", "--distgpu-simulate-gpus=4", "-p", "xdist.plugin", "-n2"]
    return make_suite(SUITE).run(*options, env={"CUDA_VISIBLE_DEVICES": "3,1"})


def assert_found(run, name, words, line):
    test = run[name]
    assert test.status == "failed", run.output
    assert words in test.message
    assert f"programs.py:{run.line(line, 'programs.py')}" in test.text


@pytest.mark.parametrize(
    "name, words, line",
    [
        ("program[mismatch]", "mismatch", "mismatch"),
        ("program[deadlock]", "both receive first", "deadlock"),
        ("program[deserter]", "rank 0", "deserted"),
        ("program[both_send_first]", "NCCL", "send"),
        ("program[no_wait]", "reads", "no wait"),
        ("program[stream_race]", "race", "race"),
        ("a_race_with_no_group", "race", "race"),
        ("one_of_two_jobs_is_wrong", "mismatch", "mismatch"),
        ("a_second_group_in_the_same_processes", "mismatch", "mismatch"),
        ("a_job_of_a_rank", "mismatch", "mismatch"),
        ("waits_for_that_pool_for_ever", "both receive first", "deadlock"),
        ("this_process_is_a_rank_too", "mismatch", "mismatch"),
    ],
)
def test_a_finding_fails_the_test_although_the_launcher_minds_nothing(run, name, words, line):
    assert_found(run, f"test_{name}", words, line)
    assert run[f"test_{name}"].text.count(run[f"test_{name}"].message) == 1


@pytest.mark.parametrize(
    "name",
    [
        "test_jobs_in_turn_and_at_once",
        "test_an_expected_failure[own_error]",
        "test_an_expected_failure[exits_with_an_error]",
        "test_not_strict",
        "test_leaves_a_job",
        "test_which_has_ended",
        "TestWiderFixture::test_keeps_its_job[1]",
        "TestWiderFixture::test_keeps_its_job[2]",
        "test_until_it_ends",
        "test_starts_a_pool",
        "test_nvidia_smi",
        "test_nvml",
        "test_an_environment_built_from_nothing",
        "test_an_environment_of_bytes",
        "test_a_spawned_process_can_decline",
        "test_a_python_without_the_plugin[True]",
        "test_children_have_the_memory_of_the_test",
    ],
)
def test_sound_tests_pass(run, name):
    assert run[name].status == "passed", run[name].text


def test_a_finding_leaves_other_jobs_alone(run):
    said = run["test_one_of_two_jobs_is_wrong"].sections["Captured stdout call"]
    assert "the sound job ended with [0, 0]" in said


def test_a_child_skips_the_test_with_its_reason(run):
    test = run["test_program[unsupported]"]
    assert test.status == "skipped", test.text
    assert "simulated GPUs cannot run CUDA memory pools" in test.text


def test_a_python_without_the_plugin_skips_the_test(run):
    test = run["test_a_python_without_the_plugin[False]"]
    assert test.status == "skipped", test.text
    assert "imported torch and had no simulated GPUs: install pytest-distgpu" in test.text


def test_xfail_covers_a_finding(run):
    assert run["test_xfail"].status == "xfailed"


def test_the_summary_says_what_was_killed(run):
    assert "that 1 test (test_it.py::test_leaves_a_job) left running were killed" in run.output


def test_torchrun(launched):
    assert_found(launched, "test_torchrun_in_a_shell_that_exits_with_0", "rank 0", "deserted")


def test_accelerate_launch(launched):
    assert launched["test_accelerate_launch"].status == "passed", launched.output


def test_mp_spawn(launched):
    assert_found(launched, "test_mp_spawn", "reads", "no wait")


def test_the_summary_says_that_gpus_were_hidden(launched):
    assert "distgpu: CUDA_VISIBLE_DEVICES='3,1' left 2 of those GPUs visible" in launched.output
