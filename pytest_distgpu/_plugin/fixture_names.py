"""Checks that the names in `distgpu_once` and `distgpu_per_rank` are those of fixtures."""

from __future__ import annotations

import difflib

import pytest

from .._core import notices
from .._core.settings import Settings
from .._item import pytest_private
from . import marks

_NARROWING = ("ignore", "ignore_glob", "lf")  # options under which some files are not collected


class FixtureNames:
    """A plugin that looks for each name once collection has ended.

    A run of some files sees only their fixtures, and a worker of xdist cannot end a run. There, a
    name that looks misspelt gets a line in the summary in place of an error.
    """

    def __init__(self, settings: Settings) -> None:
        self._names = dict.fromkeys(settings.once, "distgpu_once")
        self._names |= dict.fromkeys(settings.per_rank, "distgpu_per_rank")
        self._all_collected = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._all_collected &= report.passed

    @pytest.hookimpl(tryfirst=True)  # before any test is deselected
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        tests = [item for item in items if isinstance(item, pytest.Function)]
        if not tests or marks.obstacle(tests[0]):
            return
        used = {name for test in tests for name in test.fixturenames}
        one_of_each_parent = {test.parent: test for test in tests}.values()
        narrowed = any(config.getoption(option, None) for option in _NARROWING)
        whole = self._all_collected and not narrowed and not config.getoption("file_or_dir")
        for name in self._names:
            if any(pytest_private.definitions(test, name) for test in one_of_each_parent):
                continue
            text = f"{self._names[name]} names {name!r}, but no such fixture was found"
            close = difflib.get_close_matches(name, sorted(used - self._names.keys()), n=1)
            if close:
                text += f": did you mean {close[0]!r}?"
            if close and whole and not hasattr(config, "workerinput"):
                raise pytest.UsageError(text)
            if close or whole:
                notices.add(text)
