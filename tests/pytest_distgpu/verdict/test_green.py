"""A skip or an xfail on one rank hides nothing that another rank does."""

from pathlib import Path

import pytest

from pytest_distgpu._core.stacks import without_addresses

SUITES = Path(__file__).parent / "suites"


@pytest.fixture(scope="module", params=["auto", "fresh"])
def run(make_suite, request):
    return make_suite(SUITES / "green.py").run("-rx", f"--distgpu-start={request.param}")


@pytest.mark.parametrize("name", ["test_skip", "test_xfail_raises", "test_xfail_crash"])
def test_a_late_failure_is_seen(run, name):
    assert (run[name].status, run[name].message) == ("failed", "rank 1: AssertionError: late")


@pytest.mark.parametrize("name", ["test_both_expected", "test_expected_mismatch"])
def test_expected_failures_stay_expected(run, name):
    assert run[name].status == "xfailed", run[name].text


def test_a_skip_says_who_did_not_finish(run):
    test = run["test_peer_waits_in_a_collective"]
    assert test.status == "skipped"
    assert f"no (rank 1 stopped unfinished at test_it.py:{run.line('barrier')})" in test.text


def test_an_xfail_says_who_did_not_finish(run):
    assert f"known (rank 0 stopped unfinished at test_it.py:{run.line('init')})" in run.output


def test_a_deadlock_of_the_other_ranks_is_reported(run):
    test = run["test_peers_deadlock"]
    assert (test.status, "deadlock" in test.message.lower()) == ("failed", True), test.text


def test_failures_and_warnings_that_differ_only_in_an_address_merge(run):
    assert run["test_addresses"].message.startswith("ranks 0-1: assert 1.0 == 2")
    assert run.output.count("UserWarning: about <built-in method item") == 1


@pytest.mark.parametrize(
    "text, same",
    [
        ("<Foo object at 0x7f3a00{}0>", True),
        ("<test_it.Long...x7f3a00{}0>", True),
        ("<test_it.Lo...a00{}0>", True),
        ("<Mock id='14000{}'>", True),
        ("checksum 0xdeadbee{} is wrong", False),
    ],
)
def test_what_counts_as_an_address(text, same):
    assert (without_addresses(text.format(1)) == without_addresses(text.format(2))) is same
