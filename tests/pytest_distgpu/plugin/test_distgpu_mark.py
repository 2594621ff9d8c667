"""The `distgpu` mark, by which `-m` finds distributed tests."""

from pathlib import Path

import pytest

OF_TWO = {"test_marked[ws2]", "test_by_fixture"}
OF_FOUR = {"test_marked[ws4]", "test_by_hook", "test_by_class"}
PLAIN = {"test_plain", "test_gpu_gate"}


@pytest.mark.parametrize(
    "args, expected",
    [
        (["-m", "not distgpu"], PLAIN),
        (["-m", "distgpu(world_size=4)"], OF_FOUR),
        (["-m", "distgpu", "-k", "not gpu"], OF_TWO | OF_FOUR),
        (["-m", "distgpu(world_size=3)", "--distgpu-unmarked=3"], PLAIN),
    ],
)
def test_selection(make_suite, args, expected):
    suite = make_suite(Path(__file__).parent / "suites" / "labelled")
    lines = suite.run("--collect-only", "-q", "--strict-markers", *args).output.splitlines()
    assert {line.rpartition("::")[2] for line in lines if "::" in line} == expected


def test_a_rank_sees_it(with_comms, request):
    assert request.node.get_closest_marker("distgpu").kwargs == {"world_size": 2}
