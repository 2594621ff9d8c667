"""--distgpu-torch-suites, on subclasses of torch's own test cases."""

from pathlib import Path

import pytest
import torch

CASES = Path(__file__).parent / "suites" / "harness_cases.py"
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
WHEEL = """
    from torch.testing._internal.distributed import distributed_test as theirs

    class Gloo(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._spawn_processes()
"""
# Stands in for four GPUs, in the pytest process alone.
FOUR_GPUS = """
    from pytest_distgpu._launch.devices import choice as devices, inventory

    gpus = tuple(devices.Gpu(str(index), str(index)) for index in range(4))
    inventory.take = lambda: devices.Inventory(gpus, frozenset({"gloo", "nccl"}))
"""
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite({"test_it.py": CASES})


@pytest.fixture(scope="module")
def run(suite):
    return suite.run(*OPTIONS, "-W", "error:only a warning", env=NO_GPUS)


def line_of(text):
    (number,) = (n for n, line in enumerate(CASES.read_text().splitlines(), 1) if text in line)
    return number


def test_outcomes(run):
    assert run.statuses == STATUSES, run.output


def test_the_summary_names_the_launchers(run):
    assert " tests of torch's harness, start: fork\n" in run.output
    assert "1 test stayed on torch's launcher: OwnStart starts its processes" in run.output
    assert "1 test of torch's harness started no processes, and ran nothing" in run.output
    assert "3 tests skipped for lack of GPUs" in run.output


def test_a_failure_names_its_rank_and_line_once(run):
    test = run["Verdicts::test_asserts"]
    assert test.message.startswith("rank 1: AssertionError: assert (1 + 10) == 10")
    assert f"rank 1 failed at test_it.py:{line_of('self.rank + 10')}" in test.text
    assert "rank 0: stranded at test_it.py" in test.text
    assert "common_distributed" not in test.text
    assert "Traceback" not in "".join(test.sections.values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "Verdicts::test_segfaults",
            f"rank 1: killed by SIGSEGV at test_it.py:{line_of('_at(0)')}",
        ),
        ("Verdicts::test_exits_early", "rank 1: exited with code 0 before the test ended"),
        ("Verdicts::test_leaves_at_once", "rank 1: exited with code 0 before the test ended"),
        ("Verdicts::test_pytest_fail", "rank 1: Failed: not on this rank"),
        ("Verdicts::test_long_message", "ranks 0-1: ValueError: xxx"),
        ("Verdicts::test_hangs", "timed out after 1 s: rank 1 still running at test_it.py"),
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


def test_output_is_kept_by_rank(run):
    sections = run["Verdicts::test_passes"].sections
    for rank in range(2):
        assert f"seen by {rank}\n" in sections[f"Captured stdout rank {rank} call"]


def test_set_up_and_tear_down_run_once_in_the_pytest_process(suite, run):
    events = [line.split() for line in (suite.path / "events").read_text().splitlines()]
    ranks = {pid for event, pid in events if event == "rank"}
    parents = [(event, pid) for event, pid in events if event != "rank"]
    assert len(ranks) == 3
    assert len({pid for _, pid in parents} - ranks) == 1
    assert [event for event, _ in parents[:2]] == ["setUpClass", "setUp"]
    assert {event for event, _ in parents[2:]} == {f"exit-0-of-{pid}" for pid in ranks}


def test_a_sample_of_the_suite_in_torchs_wheel(make_suite, tmp_path):
    names = [f"test_it.py::Gloo::{name}" for name in SAMPLE]
    env = {"BACKEND": "gloo", "WORLD_SIZE": "3", "TEMP_DIR": str(tmp_path), **NO_GPUS}
    run = make_suite(WHEEL).run(*OPTIONS, *names, env=env)
    assert run.statuses == {f"Gloo::{name}": status for name, status in SAMPLE.items()}, run.output
    assert "start: fork\n" in run.output  # although the module reads WORLD_SIZE on import


def test_as_on_a_machine_with_gpus(make_suite):
    """Ranks come from a fresh template there, and see every GPU. Other options still hold."""
    source = """
        import os, sys
        from torch.testing._internal import common_distributed as theirs

        class Case(theirs.MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_sees_all(self):
                assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"

            def test_wants_more(self):
                sys.exit(theirs.TEST_SKIPS["multi-gpu-8"].exit_code)

        def test_unmarked(world_size):
            assert world_size == 3
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
    """
    suite = make_suite({"test_it.py": source, "conftest.py": FOUR_GPUS})
    options = ("--distgpu-start=fresh", "--distgpu-missing-gpu=fail", "--distgpu-unmarked=3")
    run = suite.run("--distgpu-torch-suites", *options)
    assert run.statuses == {
        "Case::test_sees_all": "passed",
        "Case::test_wants_more": "failed",
        "test_unmarked": "passed",
    }, run.output
    assert "8 CUDA devices (--distgpu-missing-gpu=fail)" in run["Case::test_wants_more"].message


def test_a_harness_of_another_shape_is_refused_at_the_start(make_suite):
    source = """
        import sys, types, torch

        class MultiProcessTestCase:
            def _join_processes(self, fn, another):
                pass

        module = types.ModuleType("torch.testing._internal.common_distributed")
        module.MultiProcessTestCase = MultiProcessTestCase
        sys.modules[module.__name__] = module

        def test_it():
            pass
    """
    run = make_suite(source).run(*OPTIONS)
    assert (run.code, run.statuses) == (pytest.ExitCode.USAGE_ERROR, {})
    assert f"does not know torch {torch.__version__}" in run.output
    assert "MultiProcessTestCase._join_processes(self, fn)" in run.output
    assert "Run without the option" in run.output
