"""--distgpu-torch-suites, on subclasses of torch's MultiProcContinuousTest."""

from pathlib import Path

import pytest
import torch

CASES = Path(__file__).parent / "suites" / "continuous_cases.py"
RANKED = "import os; LOCAL_RANK = int(os.environ.get('LOCAL_RANK', -1))"
STATUSES = {
    "State::test_1_leaves_state": "passed",
    "State::test_2_skips": "skipped",
    "State::test_3_skips_on_one_rank": "skipped",
    "State::test_4_finds_state": "passed",
    "Faults::test_a_asserts": "failed",
    "Faults::test_b_segfaults": "failed",
    "Faults::test_c_exits": "failed",
    "Faults::test_d_leaves_at_once": "failed",
    "Faults::test_e_hangs": "failed",
    "Faults::test_f_deadlocks": "failed",
    "Faults::test_g_mismatch": "failed",
    "Faults::test_h_skip_strands_a_peer": "skipped",
    "Faults::test_i_expected_failure": "xfailed",
    "Faults::test_j_passes_after_all_that": "passed",
    "TooFewGpus::test_first": "skipped",
    "TooFewGpus::test_second": "skipped",
    "LearnsALibrary::test_it": "passed",
    "ImportsItAgain::test_it": "passed",
    "Threads::test_raises": "failed",
    "DTensors::test_it": "passed",
    "OwnLoop::test_it": "passed",
}

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch lacks the class")


@pytest.fixture(scope="module")
def run(make_suite):
    options = "--distgpu-torch-suites", "-k", "not OnGpus"
    suite = make_suite(CASES)
    (suite.path / "site-packages").mkdir()
    (suite.path / "site-packages" / "ranked.py").write_text(RANKED)
    return suite.run(*options, "-o", "pythonpath=site-packages", dynamo=True)


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


@pytest.mark.parametrize(
    "name, line", [("a_asserts", "asserts"), ("b_segfaults", "segfaults"), ("e_hangs", "hangs")]
)
def test_a_report_names_the_rank_and_the_line(run, name, line):
    text = run[f"Faults::test_{name}"].text
    assert "rank 1" in text and f"test_it.py:{run.line(line)}" in text, text


@pytest.mark.parametrize(
    "name, words",
    [
        ("c_exits", "exited with code 0 before the test ended"),
        ("g_mismatch", "int32"),
    ],
)
def test_a_report_says_what_happened(run, name, words):
    assert words in run[f"Faults::test_{name}"].message


@pytest.mark.parametrize(
    "words",
    [
        "2 tests skipped for lack of GPUs",
        "1 test stayed on torch's launcher: OwnLoop runs its workers in its own way",
    ],
)
def test_the_summary(run, words):
    assert words in run.output


def test_a_deadlock_does_not_wait_for_the_timeout_of_torchs_group(run):
    assert run["Faults::test_f_deadlocks"].message.startswith("deadlock")
    assert "Timed out" not in run["Faults::test_f_deadlocks"].text


@pytest.fixture(scope="module")
def simulated(make_suite):
    options = "--distgpu-torch-suites", "--distgpu-simulate-gpus=2"
    return make_suite(CASES).run(*options, "-k", "OnGpus or DTensors", dynamo=True)


@pytest.mark.parametrize(
    "name, status",
    [
        ("OnGpus::test_1_sum", "passed"),
        ("OnGpus::test_2_cpu_tensor", "failed"),
        ("DTensors::test_it", "passed"),
    ],
)
def test_on_simulated_gpus(simulated, name, status):
    assert simulated[name].status == status, simulated[name].text
