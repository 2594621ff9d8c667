"""A new kind of job is one folder and one line."""

from pathlib import Path


def test_a_mode_brings_its_own_job(make_suite):
    suite = make_suite(Path(__file__).parent / "suites" / "new_mode")
    run = suite.run("-p", "add_mode", "--distgpu-greeting", "--doctest-modules", "test_it.py")
    function = next(r for r in run.reports if r["message"].startswith("rank 1: assert 1 == 0"))
    assert ["Captured stdout rank 1 setup", "hello from rank 1\n"] in function["sections"]
    assert "only a test function or method can run on ranks" in run.output
