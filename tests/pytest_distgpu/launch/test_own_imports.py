"""A rank finds the harness's own code imported: compiling it would double a test's time."""

from pytest_distgpu import run

SUITE = """
    import os, sys, pytest

    os.register_at_fork(after_in_child=lambda: globals().update(INHERITED=set(sys.modules)))

    @pytest.mark.world_size(1)
    def test_it(with_comms):
        assert not [name for name in sys.modules.keys() - INHERITED if "distgpu" in name]
"""


def test_a_marked_test_on_the_fresh_route(make_suite):
    make_suite(SUITE).run("--distgpu-start=fresh", cold=True).assert_all_passed(1)


def test_run():
    def imported(comms):
        import sys

        names = sys.modules["pytest_distgpu._rank.imports"].log.names
        return [name for name in names if "distgpu" in name]

    assert run(imported, world_size=1, device="cpu") == [[]]
