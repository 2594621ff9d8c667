"""Has the processes that a test starts watched, and lets what they meet decide the test."""

from __future__ import annotations

import dataclasses
import functools
import os
import signal
import threading
from collections.abc import Generator
from typing import Any

import pytest

from ..._child import joining
from ..._commands.watcher import News, Watcher
from ..._core import simulation
from ..._core.errors import RankFailure
from ..._item import pytest_private
from ..._plugin.hookspecs import Plugin, Services
from ..._plugin.reports import item_place
from ..._rank import context


class _Overdue(BaseException):
    """Ends a test that still waits for its children, seconds after they have decided it."""


class Children(Plugin):
    """Gives each test, and each fixture of a wider scope, its own children, which end with it."""

    def __init__(self, services: Services, directory: str) -> None:
        self._services, self._directory = services, directory
        self._owner = ""  # the current test's
        self._may_interrupt = False
        self._signal = signal.SIGRTMAX - 1  # no program that we know of uses it

    @functools.cached_property
    def _watcher(self) -> Watcher:
        """Made for the first test, since a template cannot be forked from beside its thread."""
        can_interrupt = threading.current_thread() is threading.main_thread()
        if can_interrupt:
            signal.signal(self._signal, self._interrupt)
        thread = threading.get_ident()

        def on_overdue() -> None:
            if can_interrupt and self._may_interrupt:
                signal.pthread_kill(thread, self._signal)

        watcher = Watcher(self._directory, on_overdue)
        self._services.config.add_cleanup(watcher.close)
        return watcher

    def _interrupt(self, number: int, frame: object) -> None:
        __tracebackhide__ = True
        if self._may_interrupt:
            raise _Overdue

    def _pass_to(self, owner: str) -> None:
        assert simulation.current is not None
        directory = self._directory if owner else ""
        changed = dataclasses.replace(simulation.current, directory=directory, owner=owner)
        simulation.pass_on(changed)

    def _new_owner(self) -> str:
        assert self._watcher
        return os.urandom(8).hex()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        if not context.current:  # a rank that is a fork of pytest has these hooks too
            self._owner = self._new_owner()
            self._pass_to(self._owner)
        return (yield from self.pytest_runtest_call())  # ranks run during the setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        """Lets the watcher interrupt a test that its children have decided."""
        __tracebackhide__ = True
        self._may_interrupt = True
        try:
            yield
        finally:
            self._may_interrupt = False

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if context.current or request.scope == "function" or simulation.current is None:
            return (yield)
        outer, owner = simulation.current.owner, self._new_owner()
        request.addfinalizer(lambda: self._watcher.end(owner))  # after the fixture's own teardown
        self._pass_to(owner)
        try:
            return (yield)
        finally:
            self._pass_to(outer)

    # Innermost, so that xfail marks and other plugins see the outcome that we give.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # Ranks run during the setup. What their children meet is for the call to report.
        if context.current or not self._owner or (call.when == "setup" and report.passed):
            return report
        if call.when == "teardown":
            self._end_test(item)
        news = self._watcher.take_news()
        self._services.add_summary_lines(item, *news.summary_lines)
        if news.findings:
            _fail(item, call, report, news)
        elif news.unsupported and call.when != "teardown":
            _skip(item, call, report, news.unsupported[0])
        return report

    def _end_test(self, item: pytest.Item) -> None:
        joining.withdraw()  # this process may have been a rank, beside its children
        if self._watcher.end(self._owner)[1]:
            line = "the processes that {} ({names}) left running were killed"
            self._services.add_summary_lines(item, line)
        self._owner = ""
        self._pass_to("")

    def pytest_sessionfinish(self) -> None:
        if self._owner and not context.current:  # after Ctrl-C or pytest.exit()
            self._watcher.end(self._owner)


def _as_raised(error: BaseException) -> pytest.ExceptionInfo[BaseException]:
    try:
        raise error
    except BaseException:
        return pytest.ExceptionInfo.from_current()


def _fail(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, news: News
) -> None:
    parts: list[object] = []
    for found in news.findings:
        parts.append(f"{found.summary}\n\n{found.text}\n")
    parts.append("This was found in processes that the test started.")
    if report.failed and call.excinfo and not call.excinfo.errisinstance(_Overdue):
        first_line = call.excinfo.exconly().strip().partition("\n")[0]
        parts.append(f"The test itself raised {first_line}")
    lead = news.findings[0]
    call.excinfo = _as_raised(RankFailure(lead.summary, next(iter(lead.ranks), None)))
    report.outcome = "failed"
    report.longrepr = pytest_private.failure_repr(parts, *item_place(item), lead.summary)


def _skip(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, reason: str
) -> None:
    call.excinfo = _as_raised(pytest.skip.Exception(reason))
    report.outcome, report.longrepr = "skipped", (*item_place(item), f"Skipped: {reason}")
