"""Lines and branches that only ranks ran are counted."""

import json
import sys
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


PYTEST_COV = "pytest -p pytest_cov.plugin --cov=lib --cov-branch"
ALL_BUT_STEP = ["before_failing", "before_hanging", "in_run", "never"]


@pytest.mark.parametrize(
    "command, missing",
    [
        (PYTEST_COV, ["never"]),
        (
            f"{PYTEST_COV} -p xdist.plugin -n1 --distgpu-start=fresh -k passes",
            ALL_BUT_STEP,
        ),
        (
            "coverage run --branch --include=lib.py -m pytest --distgpu-start=spawn -k passes",
            ALL_BUT_STEP,
        ),
    ],
    ids=["pytest-cov-fork", "xdist-fresh", "coverage-spawn"],
)
def test_coverage(make_suite, command, missing):
    suite = make_suite(SUITES / "covered")
    program, *args = command.split()
    if "xdist.plugin" in args:
        run = suite.run(*args)
    else:  # torch is imported under coverage, as in a real project
        run = suite.run(*args, command=[sys.executable, "-m", program])
    assert run["test_passes"].status == "passed"
    assert "CoverageWarning" not in run.output
    suite.run("coverage", "json", command=[sys.executable, "-m"])
    measured = json.loads((suite.path / "coverage.json").read_text())["files"]["lib.py"]
    assert measured["missing_lines"] == [run.line(name, "lib.py") for name in missing]
    assert measured["missing_branches"] == []
    assert measured["summary"]["covered_branches"] == 2
