"""One test's trouble stays its own, and a limit of the machine is named with its fix."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"

FIRST_LINES = {
    "test_too_many_descriptors": "open files is reached: raise it with `ulimit -n`",
    "test_too_many_processes": "the limit on processes and threads, or on memory, is reached",
    "test_full_disk": "a disk is full: free some space",
    "test_full_disk_in_a_rank": "a disk is full: free some space",
    "test_kills_the_template": "lost with the template",
}
INNOCENT = [
    "test_sees_no_child",
    "test_huge_timeout",
    "test_kills_its_children",
    "test_after_the_killing",
    "test_before_a_large_test",
    "test_after_too_many_descriptors",
    "test_plain_after_too_many_descriptors",
    "test_after_the_limits",
    "test_the_loner_is_gone",
]


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(SUITES / "troubles.py").run()


@pytest.mark.parametrize("name", FIRST_LINES)
def test_the_first_line_names_the_trouble(run, name):
    assert run[name].status in ("failed", "error in setup")
    assert FIRST_LINES[name] in run[name].text.splitlines()[0], run[name].text


@pytest.mark.parametrize("name", INNOCENT)
def test_other_tests_pass(run, name):
    assert run[name].status == "passed", run[name].text


def test_no_trouble_costs_the_run_its_fast_route(run):
    assert "start: fresh" not in run.output
