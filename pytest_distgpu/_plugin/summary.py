"""The lines at the end of a run. Their facts ride on reports, so that they cross xdist."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import pytest

_ATTRIBUTE = "distgpu"


def attach(report: pytest.TestReport, facts: list[str]) -> None:
    """Each fact is a line with `{}` where the count of its tests goes."""
    setattr(report, _ATTRIBUTE, facts)


class Summary:
    def __init__(self) -> None:
        self._tests: dict[str, set[str]] = defaultdict(set)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for fact in getattr(report, _ATTRIBUTE, ()):
            self._tests[fact].add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = Counter({fact: len(tests) for fact, tests in self._tests.items()})
        for fact, count in counts.most_common():
            line = fact.replace("{}", f"{count} test{'s' * (count > 1)}", 1)
            terminalreporter.write_line(f"distgpu: {line}")
