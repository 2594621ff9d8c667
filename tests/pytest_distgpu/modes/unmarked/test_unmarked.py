"""--distgpu-unmarked, on suites that were written for `torchrun -m pytest`."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


STATUSES = {
    "test_true_ranks": "passed",
    "test_own_parameter[cpu:0]": "passed",
    "test_dies": "failed",
    "test_fails_on_one": "failed",
    "test_goes_on": "passed",
    "test_skipped": "skipped",
    "test_slow_failure_beside_a_skip": "failed",
    "test_fails_where_rank_0_skips": "failed",
    "Last::test_fails": "failed",
    "Last::test_skipped": "skipped",
    "test_marked": "passed",
    "test_real_objects": "passed",
    "test_real_groups": "passed",
    "test_mismatch": "failed",
    "Case::test_case": "passed",
    "test_own_store": "passed",
    "TestOwnSize::test_it[4]": "passed",
    "test_keeps_its_variable": "passed",
}


@pytest.fixture(scope="module")
def run(make_suite):
    """Each module finds its rank in another way. One that kept pytest's would be rank 0."""
    return make_suite(SUITES / "modules").run("--distgpu-unmarked=3")


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_every_test_is_listed(run):
    assert set(run.tests) == set(STATUSES), run.output


def test_ranks_are_forks_of_a_template_that_has_torch(run):
    assert "start: fresh (a process group is opened on import), ranks import" in run.output


def test_a_rank_that_dies_is_named(run):
    assert run["test_dies"].message.startswith("rank 2: killed by SIGKILL")


@pytest.mark.parametrize(
    "name, message",
    [
        ("test_fails_on_one", "rank 1: assert 1 != 1"),
        ("test_fails_where_rank_0_skips", "rank 2: KeyError"),
    ],
)
def test_a_rank_that_fails_is_named(run, name, message):
    assert run[name].message == message


@pytest.mark.parametrize(
    "name, words", [("test_skipped", "Skipped: needs 4 ranks"), ("test_mismatch", "MAX")]
)
def test_the_report_gives_the_cause(run, name, words):
    assert words in run[name].text


def test_a_group_that_conftest_opens_under_xdist(make_suite):
    run = make_suite(SUITES / "conftest_opens").run(
        "-o", "distgpu_unmarked=2", "-p", "xdist", "-n", "1"
    )
    run.assert_all_passed(1)


def test_a_group_that_is_closed_again_on_import_still_rules_out_a_fork(make_suite):
    make_suite(SUITES / "closes_again.py").run("--distgpu-unmarked=2").assert_all_passed(1)


def test_forked_ranks_open_real_groups(make_suite):
    run = make_suite(SUITES / "opens_in_test.py").run("--distgpu-unmarked=2")
    run.assert_all_passed(1)
    assert "start: fork\n" in run.output
