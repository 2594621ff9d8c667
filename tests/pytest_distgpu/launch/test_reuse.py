"""`--distgpu-reuse` keeps ranks only while that cannot change a result."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"

UNCLEAN = {
    "fail": "failed",
    "skip": "skipped",
    "leak": "passed",
    "destroy": "passed",
    "thread": "passed",
    "mismatch": "failed",
    "unreceived": "passed",
}
STATUSES = {
    **{f"test[before_{what}]": "passed" for what in UNCLEAN},
    **{f"test[{what}]": status for what, status in UNCLEAN.items()},
    "test[last]": "passed",
    "test_opens_ours": "passed",
    "test_opens_its_own": "passed",
    "TestSubtest::test_fails": "failed",
    "test_after_a_failure": "passed",
    "test_same_on_import": "passed",
    "test_private_group": "passed",
    "test_new_world[1]": "passed",
    "test_new_world[2]": "passed",
    "test_one_value[1]": "passed",
    "test_one_value[2]": "passed",
}


@pytest.fixture(scope="module", params=["auto", "fresh"])
def run(make_suite, request):
    return make_suite(SUITES / "reuse").run("--distgpu-reuse", f"--distgpu-start={request.param}")


def pid(run, step):
    return run[f"test[{step}]"].sections["Captured stdout rank 0 setup"]


@pytest.mark.parametrize("name", STATUSES)
def test_status(run, name):
    assert run[name].status == STATUSES[name], run[name].text


def test_every_test_is_listed(run):
    assert set(run.tests) == set(STATUSES), run.output


@pytest.mark.parametrize("what", UNCLEAN)
def test_ranks_are_kept_after_a_clean_test(run, what):
    assert pid(run, what) == pid(run, f"before_{what}")


@pytest.mark.parametrize("what", UNCLEAN)
def test_ranks_are_not_used_again_after_an_unclean_test(run, what):
    assert pid(run, what) not in [pid(run, step) for step in [*UNCLEAN, "last"] if step != what]


def test_ranks_are_kept_although_a_test_used_the_store_and_made_groups(run):
    names = ["test_new_world[1]", "test_new_world[2]"]
    assert len({run[name].sections["Captured stdout rank 0 call"] for name in names}) == 1
