"""The `distgpu` mark, by which `-m` finds distributed tests."""

from pathlib import Path

import pytest

OF_TWO = {"test_marked[ws2]", "test_by_fixture", "test_by_early_plugin"}
OF_FOUR = {"test_marked[ws4]", "test_by_hook", "test_by_class"}
PLAIN = {"test_plain", "test_gpu_gate", "test_bad_gate"}


@pytest.mark.parametrize(
    "args, expected",
    [
        (["-m", "not distgpu"], PLAIN),
        (["-m", "distgpu(world_size=4)"], OF_FOUR),
        (["-m", "distgpu", "-k", "not gpu"], OF_TWO | OF_FOUR | {"test_by_property"}),
        (["-m", "distgpu(world_size=3)", "--distgpu-unmarked=3"], PLAIN - {"test_bad_gate"}),
    ],
)
def test_selection(make_suite, args, expected):
    suite = make_suite(Path(__file__).parent / "suites" / "labelled")
    run = suite.run("--collect-only", "-q", "--strict-markers", "-p", "early", *args)
    lines = run.output.splitlines()
    assert run.code == 0, run.output
    assert {line.rpartition("::")[2] for line in lines if "::" in line} == expected


def test_a_rank_sees_it(with_comms, request):
    assert request.node.get_closest_marker("distgpu").kwargs == {"world_size": 2}


def test_a_copy_of_our_line_from_an_earlier_release_is_not_the_projects_own_mark(make_suite):
    line = "world_size(*sizes, check=True): run the test in that many fresh processes"
    suite = make_suite(Path(__file__).parent / "suites" / "labelled")
    run = suite.run("--collect-only", "-q", "-o", f"markers={line}", "-m", "distgpu")
    assert "test_marked[ws4]" in run.output
