"""The lines at the end of a run. They ride on reports, so that they cross xdist.

A test adds a *summary line*, and equal lines of all tests become one. In a line, `{}` stands for
the count of its tests ("3 tests"), and `{names}` for the first few of their ids.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import pytest

from .._core import notices

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_ATTRIBUTE = "distgpu"
_NOTICES = "distgpu_notices"
_NAMED = 3


def attach(report: pytest.TestReport, summary_lines: list[str]) -> None:
    """Puts a test's summary lines, and this process's new notices, on its last report."""
    if summary_lines:
        setattr(report, _ATTRIBUTE, summary_lines)
    if texts := notices.take():
        setattr(report, _NOTICES, texts)


class Summary:
    """A plugin that gathers the tests' summary lines and prints them."""

    def __init__(self, debug_log: str | None) -> None:
        self._debug_log = debug_log
        self._tests: dict[str, dict[str, None]] = defaultdict(dict)  # ids, in order, by line
        self._notices: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for line in getattr(report, _ATTRIBUTE, ()):
            self._tests[line][report.nodeid] = None
        self._notices += getattr(report, _NOTICES, ())

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        for line, tests in sorted(self._tests.items(), key=lambda pair: -len(pair[1])):
            terminalreporter.write_line(f"distgpu: {_filled(line, list(tests))}")
        for text in dict.fromkeys([*self._notices, *notices.take()]):
            terminalreporter.write_line(f"distgpu: {text}")
        if self._debug_log:
            terminalreporter.write_line(f"distgpu: the debug log is {self._debug_log}")


def _filled(line: str, tests: list[str]) -> str:
    count = "1 test" if len(tests) == 1 else f"{len(tests)} tests"
    names = [*tests[:_NAMED], "..."] if len(tests) > _NAMED else tests
    fields = {"{}": count, "{names}": ", ".join(names)}
    # Each once: what follows may be the user's text.
    return re.sub(r"\{(names)?\}", lambda found: fields.pop(found[0], found[0]), line)
