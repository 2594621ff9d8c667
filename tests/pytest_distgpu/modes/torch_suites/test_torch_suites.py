"""--distgpu-torch-suites, on subclasses of torch's own test cases."""

from pathlib import Path

import pytest
import torch

SUITES = Path(__file__).parent / "suites"
OPTIONS = ("--distgpu-torch-suites",)
STATUSES = {
    "Verdicts::test_passes": "passed",
    "Verdicts::test_asserts": "failed",
    "Verdicts::test_segfaults": "failed",
    "Verdicts::test_exits_early": "failed",
    "Verdicts::test_leaves_at_once": "failed",
    "Verdicts::test_pytest_fail": "failed",
    "Verdicts::test_long_message": "failed",
    "Verdicts::test_hangs": "failed",
    "Verdicts::test_mismatch": "failed",
    "Verdicts::test_skips": "skipped",
    "Verdicts::test_skips_by_exit_code": "skipped",
    "Verdicts::test_skips_by_leaving_at_once": "skipped",
    "Verdicts::test_slow_failure_beside_a_skip": "failed",
    "Verdicts::test_skip_strands_a_peer": "skipped",
    "Verdicts::test_expected_failure": "xfailed",
    "Verdicts::test_xfail_mark": "xfailed",
    "Verdicts::test_pytest_xfail": "xfailed",
    "Verdicts::test_warns": "passed",
    "Verdicts::test_marked": "failed",
    "Verdicts::test_width_width_1": "passed",
    "Verdicts::test_width_width_2": "failed",
    "Lifecycle::test_it": "passed",
    "ReturnCodes::test_special": "passed",
    "ReturnCodes::test_special_signal": "passed",
    "ReturnCodes::test_special_missed": "failed",
    "ReturnCodes::test_unchecked": "passed",
    "ReturnCodes::test_unchecked_raises": "failed",
    "ReturnCodes::test_unlisted": "failed",
    "OwnCheck::test_codes": "passed",
    "OwnCheck::test_pipe": "passed",
    "OwnCheck::test_error": "passed",
    "OwnCheck::test_crash": "failed",
    "OwnCheck::test_mismatch": "failed",
    "OwnRun::test_has_a_group": "passed",
    "OwnRun::test_never_reached": "failed",
    "OwnRun::test_fails_before_a_wait": "failed",
    "Epilogue::test_fails": "failed",
    "Epilogue::test_after_a_skip": "skipped",
    "NoStart::test_it": "passed",
    "OwnStart::test_it": "passed",
    "TooMany::test_it": "failed",
    "FsdpOnAccelerators::test_it": "skipped",
    "Fsdp::test_subtests": "passed",
    "Fsdp::test_failing_subtest": "failed",
    "DTensors::test_it": "passed",
    "ShardedTensors::test_it": "passed",
    "test_plain": "passed",
}
# Of the suite in torch's wheel, with their outcomes on torch's launcher when there is no GPU.
SAMPLE = {
    "test_all_reduce_sum": "passed",
    "test_all_gather_object_default_pg": "passed",
    "test_DistributedDataParallelCPU": "passed",
    "test_monitored_barrier_gloo_rank_0_timeout": "passed",
    "test_barrier_timeout_full_group": "passed",
    "test_ddp_has_finalized": "skipped",
    "test_send_recv_any_source": "passed",
    "test_all_reduce_sum_cuda": "skipped",
    "test_all_to_all": "skipped",
}


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite(SUITES / "harness_cases.py")


@pytest.fixture(scope="module")
def run(suite):
    return suite.run(*OPTIONS, "-W", "error:only a warning", dynamo=True)


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_every_test_is_listed(run):
    assert set(run.tests) == set(STATUSES), run.output


@pytest.mark.parametrize(
    "words",
    [
        " tests of torch's harness, start: fork\n",
        "1 test stayed on torch's launcher: OwnStart starts its processes",
        "1 test of torch's harness started no processes, and ran nothing",
        "3 tests skipped for lack of GPUs",
    ],
)
def test_the_summary_names_the_launchers(run, words):
    assert words in run.output


def test_a_failure_names_its_rank_and_line_once(run):
    test = run["Verdicts::test_asserts"]
    assert test.message.startswith("rank 1: AssertionError: assert (1 + 10) == 10")
    assert f"rank 1 failed at test_it.py:{run.line('assert')}" in test.text
    assert "rank 0: stranded at test_it.py" in test.text
    assert "common_distributed" not in test.text
    assert "Traceback" not in "".join(test.sections.values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Verdicts::test_exits_early", "rank 1: exited with code 0 before the test ended"),
        ("Verdicts::test_leaves_at_once", "rank 1: exited with code 0 before the test ended"),
        ("Verdicts::test_pytest_fail", "rank 1: Failed: not on this rank"),
        ("Verdicts::test_long_message", "ranks 0-1: ValueError: xxx"),
        ("Verdicts::test_hangs", "timed out after 3 s: rank 1 still running at test_it.py"),
        ("Verdicts::test_mismatch", "int32"),
        ("Verdicts::test_skips", "Skipped: not today"),
        ("Verdicts::test_skips_by_exit_code", "Skipped: Need at least 8 CUDA devices"),
        ("Verdicts::test_slow_failure_beside_a_skip", "rank 1: KeyError: 'lost'"),
        ("Verdicts::test_marked", "starts its own ranks: drop the world_size mark"),
        ("ReturnCodes::test_special_missed", "Expected exit code 3 but got 0"),
        ("ReturnCodes::test_unchecked_raises", "ValueError: still an error"),
        ("ReturnCodes::test_unlisted", "rank 1: exited with code 3"),
        ("OwnCheck::test_crash", "rank 1: killed by SIGKILL"),
        ("OwnCheck::test_mismatch", "int32"),
        ("OwnRun::test_never_reached", "ranks 0-1: OSError: no such device"),
        ("OwnRun::test_fails_before_a_wait", "rank 0: ValueError: told at once"),
        ("Epilogue::test_fails", "ranks 0-1: RuntimeError: barrier timeout"),
        ("TooMany::test_it", "TooMany.world_size is 1000, above the limit of 64"),
        ("Fsdp::test_failing_subtest", "Expected 2 but got -2"),
    ],
)
def test_the_report_gives_the_cause(run, name, words):
    assert words in f"{run[name].message}\n{run[name].text}"


def test_a_crash_names_its_rank_and_line(run):
    test = run["Verdicts::test_segfaults"]
    assert (
        f"rank 1: killed by SIGSEGV at test_it.py:{run.line('segfault')}"
        in f"{test.message}\n{test.text}"
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_output_is_kept_by_rank(run, rank):
    sections = run["Verdicts::test_passes"].sections
    assert f"seen by {rank}\n" in sections[f"Captured stdout rank {rank} call"]


def test_set_up_and_tear_down_run_once_in_the_pytest_process(suite, run):
    events = [line.split() for line in (suite.path / "events").read_text().splitlines()]
    ranks = {pid for event, pid in events if event == "rank"}
    parents = [(event, pid) for event, pid in events if event != "rank"]
    assert len(ranks) == 3
    assert len({pid for _, pid in parents} - ranks) == 1
    assert [event for event, _ in parents[:2]] == ["setUpClass", "setUp"]
    assert {event for event, _ in parents[2:]} == {f"exit-0-of-{pid}" for pid in ranks}


@pytest.fixture(scope="module")
def sample(make_suite, tmp_path_factory):
    names = [f"test_it.py::Gloo::{name}" for name in SAMPLE]
    temporary = str(tmp_path_factory.mktemp("torch"))
    env = {"BACKEND": "gloo", "WORLD_SIZE": "3", "TEMP_DIR": temporary}
    return make_suite(SUITES / "wheel_suite.py").run(*OPTIONS, *names, env=env, dynamo=True)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_suite_in_torchs_wheel(sample, name):
    assert sample[f"Gloo::{name}"].status == SAMPLE[name], sample.output


def test_the_sample_alone_runs_and_in_forks(sample):
    assert len(sample.tests) == len(SAMPLE), sample.output
    assert "start: fork\n" in sample.output  # although the module reads WORLD_SIZE on import


@pytest.fixture(scope="module")
def with_gpus(make_suite):
    """Ranks come from a fresh template on a machine with GPUs. Other options still hold."""
    options = ("--distgpu-start=fresh", "--distgpu-missing-gpu=fail", "--distgpu-unmarked=3")
    run = make_suite(SUITES / "four_gpus").run(*OPTIONS, *options, dynamo=True)
    assert len(run.tests) == 3, run.output
    return run


@pytest.mark.parametrize("name", ["Case::test_sees_all", "test_unmarked"])
def test_ranks_see_every_gpu(with_gpus, name):
    assert with_gpus[name].status == "passed", with_gpus[name].text


def test_a_skip_for_lack_of_gpus_can_be_made_to_fail(with_gpus):
    test = with_gpus["Case::test_wants_more"]
    assert test.status == "failed"
    assert "8 CUDA devices (--distgpu-missing-gpu=fail)" in test.message


def test_a_harness_of_another_shape_is_refused_at_the_start(make_suite):
    run = make_suite(SUITES / "other_shape.py").run(*OPTIONS)
    assert (run.code, run.statuses) == (pytest.ExitCode.USAGE_ERROR, {})
    assert f"does not know torch {torch.__version__}" in run.output
    assert "MultiProcessTestCase._join_processes(self, fn)" in run.output
    assert "Run without the option" in run.output
