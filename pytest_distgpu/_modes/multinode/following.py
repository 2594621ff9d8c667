"""A follower's pytest: sets up and tears down the tests that node 0 assigns to it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..._core.errors import BadInput
from ..._item import pytest_private
from ..._launch.devices.choice import Inventory
from ..._launch.plan import Host, LaunchPlan, Result
from ..._plugin.hookspecs import Services, hookimpl
from ..._plugin.reports import When
from .cluster import shares
from .cluster.follower import Follower
from .cluster.messages import Advance, Assign, Declined, TornDown
from .node import NodePlugin, id_of, spanning_size


class Following(NodePlugin):
    """A follower's plugin: takes orders from node 0 in place of pytest's loop."""

    @functools.cached_property
    def _follower(self) -> Follower:
        return Follower(self._place)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        hello = self._hello(session)
        serving = _Serving(self._services, self._follower, session)
        self._begin(serving)
        with self._follower.interruptible():
            for order in self._follower.orders(hello):
                serving.obey(order)
        return True

    def pytest_internalerror(self, excrepr: object) -> None:
        self._reason = f"its pytest failed:\n{excrepr}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            return (yield)
        finally:
            if farewell := self._follower.farewell():
                session.exitstatus, self._reason = farewell.status, farewell.reason

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._follower.close(self._goodbye())
        if not isinstance(self._tests, _Serving):
            print(f"distgpu: node {self._place.node} ended before the tests", file=sys.stderr)
            return
        count = self._tests.served
        tests = "1 test" if count == 1 else f"{count} tests"
        said = self._reason or f"the report is on {self._follower.leader}"
        print(f"distgpu: node {self._place.node} took part in {tests}; {said}", file=sys.stderr)


class _Serving:
    """A follower's part in each test."""

    def __init__(self, services: Services, follower: Follower, session: pytest.Session) -> None:
        self.served = 0
        self._services, self._follower, self._session = services, follower, session
        self._items = {id_of(item): item for item in session.items}
        self._item: pytest.Item  # the last one assigned
        self._world_size = 0

    def obey(self, order: Assign | Advance) -> None:
        nextitem = self._items.get(order.next_test)
        if isinstance(order, Assign):
            self._world_size, self._item = order.world_size, self._items[order.test]
            self._session.config.hook.pytest_runtest_protocol(item=self._item, nextitem=nextitem)
            return
        call = _call(lambda: pytest_private.tear_down_to(self._session, nextitem))
        error = (
            _failure(pytest.TestReport.from_item_and_call(self._item, call)) if call.excinfo else ""
        )
        self._follower.link.send(TornDown(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Setup launches the ranks, as on one machine. The leader has the outcome."""
        hook, link, served = item.ihook, self._follower.link, self.served
        if isinstance(item, pytest.Function):
            pytest_private.renew_request(item)  # the leader may run a test again
        setup = _call(lambda: hook.pytest_runtest_setup(item=item), "setup")
        report = hook.pytest_runtest_makereport(item=item, call=setup)
        if setup.excinfo and setup.excinfo.errisinstance(pytest.skip.Exception):
            link.send(Declined("skipped", str(setup.excinfo.value)))
        elif setup.excinfo:
            link.send(Declined("failed", _failure(report)))
        elif self.served == served:
            link.send(Declined("refused", self._refusal(item)))
        teardown = _call(lambda: hook.pytest_runtest_teardown(item=item, nextitem=nextitem))
        report = hook.pytest_runtest_makereport(item=item, call=teardown)
        link.send(TornDown(_failure(report) if teardown.excinfo else ""))
        return True

    @hookimpl
    def distgpu_inventory(self) -> Inventory:
        return shares.pool(self._follower.machines, self._world_size)

    @hookimpl
    def distgpu_launch(self, plan: LaunchPlan, host: Host) -> Result:
        if plan.world_size != self._world_size:
            raise BadInput(f"its world size is {plan.world_size}, and node 0's {self._world_size}")
        self.served += 1
        self._follower.run(plan, self._services.launcher, host)
        return Result.empty(plan)  # the leader has the records

    def _refusal(self, item: pytest.Item) -> str:
        if not spanning_size(self._services, item):
            return "the test is not distributed there, or its marks are not valid"
        error = _call(item.runtest, "call").excinfo  # the stand-in keeps a refusal for this phase
        return str(error.value) if error else "the test started no ranks"


def _call(work: Callable[[], object], when: When = "teardown") -> pytest.CallInfo[Any]:
    return pytest.CallInfo.from_call(work, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))


def _failure(report: pytest.TestReport) -> str:
    output = (f"{title}:\n{text}" for title, text in report.sections if report.when in title)
    return "\n".join([f"error in {report.when}", report.longreprtext, *output])
