"""`--distgpu-torch-suites`: tests of torch's own test cases run on our ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import unittest
from collections.abc import Generator

import pytest

from ..._core.errors import BadInput
from ..._core.settings import Settings
from ..._launch.devices.choice import Needs
from ..._plugin import reports, requirements
from ..._plugin.hookspecs import Services, hookimpl
from ..._plugin.requirements import Requirements
from . import threaded, torch_harness
from .continuous import ContinuousClasses
from .launching import RanksFailed, SuiteTest
from .process_each import ProcessEachTest
from .torch_harness import Harness


@hookimpl
def distgpu_configure(services: Services) -> None:
    services.register(TorchSuites(services), "distgpu-torch-suites")


def _harness_of(item: pytest.Item) -> Harness | None:
    cls = item.cls if isinstance(item, pytest.Function) else None
    if cls is None or not issubclass(cls, unittest.TestCase):
        return None
    harness = torch_harness.harness()
    return (
        harness if harness and (issubclass(cls, harness.base) or harness.continues(cls)) else None
    )


def _test_of(services: Services, item: pytest.Item) -> SuiteTest | None:
    with contextlib.suppress(BadInput):  # the coordinator fails the test with it
        if (harness := _harness_of(item)) and isinstance(item, pytest.Function):
            return SuiteTest(services, harness, item)
    return None


class TorchSuites:
    """A plugin that redirects each test of torch's harness to our launcher."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._continuous = ContinuousClasses()

    @hookimpl(tryfirst=True)  # such a class is never an unmarked test
    def distgpu_requirements(self, item: pytest.Item, settings: Settings) -> Requirements | None:
        if (harness := _harness_of(item)) is None:
            return None
        marked = requirements.read(item, settings)
        if marked and marked.needs.world_size:
            continues = harness.continues(getattr(item, "cls", None))
            kind = "a MultiProcContinuousTest" if continues else "a MultiProcessTestCase"
            raise BadInput(
                f"{kind} starts its own ranks: drop the world_size mark or our "
                "with_comms, and give the class a world_size property"
            )
        wanted = marked or Requirements(Needs())
        return dataclasses.replace(wanted, launches_itself=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            harness = torch_harness.harness()
        except BadInput as error:
            if hasattr(session.config, "workerinput"):
                return  # xdist cannot relay a usage error, so each test fails with the message
            raise pytest.UsageError(str(error)) from None
        if harness:
            harness.cache_sources({cls for i in session.items if (cls := getattr(i, "cls", None))})

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        test = _test_of(self._services, item)
        if test is None or not test.harness.continues(test.item.cls):
            return (yield)
        with self._continuous.redirected(test):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        found = _test_of(self._services, item)
        if found is None and (seconds := self._services.settings.timeout):
            with threaded.limited(getattr(item, "cls", None), seconds):
                return (yield)
        if found is None or found.harness.continues(found.item.cls):
            return (yield)
        test = ProcessEachTest(found)
        with found.harness.redirected(found.item.instance, test.start, test.join, test.check):
            return (yield)

    # Outermost, so that xfail has been applied, by the rules that hold without us.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if report.failed and isinstance(error, RanksFailed):
            reports.fill(report, item, error.verdict, self._services.settings.jitter)
            if item.config.getoption("usepdb", False):
                call.excinfo = None  # the debugger has opened in the rank
        elif report.failed and isinstance(error, BadInput):
            reports.refuse(report, item, str(error), named=True)
        return report
