"""`run()` in a program that is not pytest."""

import sys
from pathlib import Path

SUITES = Path(__file__).parent / "suites"


def test_outside_pytest_with_no_main_guard(make_suite):
    suite = make_suite({"main.py": SUITES / "no_main_guard.py"})
    result = suite.run("main.py", command=[sys.executable])
    assert (result.code, result.output) == (0, "[0, 1] False\n")
