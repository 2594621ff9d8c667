"""Lines and branches that only ranks ran are counted."""

import json
import sys

import pytest

FILES = {
    "lib.py": """
        def step(rank, how):
            if rank == 1:
                value = "one"
            else:
                value = "zero"
            return value

        def before_failing():
            return 1

        def before_hanging():
            return 1

        def in_run():
            return 1

        def never():
            return 1
    """,
    "test_it.py": """
        import time, pytest, lib
        from pytest_distgpu import run

        @pytest.fixture(scope="module")
        def elsewhere():
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir("..")
                yield

        def test_passes(with_comms, rank, elsewhere):
            lib.step(rank, "")

        def test_fails(with_comms, rank):
            assert not lib.before_failing()

        @pytest.mark.world_size(1, timeout=3)
        def test_hangs():
            lib.before_hanging()
            time.sleep(60)

        def test_run():
            run(lambda comms: lib.in_run(), world_size=1)
    """,
}
PYTEST_COV = "pytest -p pytest_cov.plugin --cov=lib --cov-branch"
NEVER, BEFORE_HANGING, IN_RUN = 19, 13, 16


@pytest.mark.parametrize(
    "command, missing",
    [
        (PYTEST_COV, [NEVER]),
        (
            f"{PYTEST_COV} -p xdist.plugin -n1 --distgpu-start=fresh -k passes",
            [10, BEFORE_HANGING, IN_RUN, NEVER],
        ),
        (
            "coverage run --branch --include=lib.py -m pytest --distgpu-start=spawn -k passes",
            [10, BEFORE_HANGING, IN_RUN, NEVER],
        ),
    ],
    ids=["pytest-cov-fork", "xdist-fresh", "coverage-spawn"],
)
def test_coverage(make_suite, command, missing):
    suite = make_suite(FILES)
    run = suite.run(*command.split(), command=[sys.executable, "-m"])
    assert run["test_passes"].status == "passed"
    assert "CoverageWarning" not in run.output
    suite.run("coverage", "json", command=[sys.executable, "-m"])
    measured = json.loads((suite.path / "coverage.json").read_text())["files"]["lib.py"]
    assert (measured["missing_lines"], measured["missing_branches"]) == (missing, [])
    assert measured["summary"]["covered_branches"] == 2
