"""Node 0's pytest: runs the session, and assigns the tests that span nodes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Generator

import pytest

from ..._core.errors import BadInput
from ..._item import pytest_private
from ..._launch.devices.choice import Inventory
from ..._launch.plan import Host, LaunchPlan, Result
from ..._plugin.hookspecs import Services, hookimpl
from ..._plugin.host import write_line
from .cluster import shares
from .cluster.leader import Leader, NodeDeclined, NodeLost
from .cluster.messages import Assign
from .node import BY_CACHE, NodePlugin, id_of, spanning_size


class Leading(NodePlugin):
    """Node 0's plugin: waits for the followers, then lets pytest run the session."""

    @functools.cached_property
    def _leader(self) -> Leader:
        """The links to the followers. They are made after the fork, which their threads forbid."""
        return Leader(self._place, functools.partial(write_line, self._config))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        selects = any(self._config.getoption(name, False) for name in BY_CACHE)
        try:
            objections = self._leader.gather(self._hello(session), selects)
        except NodeLost as lost:
            objections = [str(lost)]
        if objections:
            self._reason = "\n".join(["the nodes cannot run together.", *objections])
            raise pytest.UsageError(self._reason)
        self._begin(_Assigning(self._services, self._leader))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        # Only now that the report is out: a follower's exit can make a scheduler end the job.
        sys.stdout.flush()
        self._reason = self._reason or self._leader.loss() or ""
        self._leader.close(self._goodbye())


class _Assigning:
    """The leader's part in each test."""

    def __init__(self, services: Services, leader: Leader) -> None:
        self._services, self._leader = services, leader
        self._assign: Assign | None = None  # None while the test stays on node 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the coordinator's
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._assign = None  # reading the size may ask for the inventory
        if size := spanning_size(self._services, item):
            self._assign = Assign(item.nodeid, id_of(nextitem), size)
        done = yield
        if loss := self._leader.loss():
            item.session.shouldfail = loss
        return done

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        # Followers first: node 0's fixtures were set up before theirs.
        leaves_scope = nextitem is None or nextitem.parent is not item.parent
        errors = self._leader.tear_down(id_of(nextitem), leaves_scope)
        try:
            yield
        finally:
            if errors:
                pytest.fail("\n\n".join(errors), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # No xfail mark expects a machine to go away.
        loss = self._leader.loss() if report.skipped and hasattr(report, "wasxfail") else None
        if loss and loss in report.longreprtext:
            report.outcome = "failed"
            del report.wasxfail
        return report

    @hookimpl
    def distgpu_inventory(self) -> Inventory | None:
        if self._assign is None:
            return None
        return shares.pool(self._leader.machines, self._assign.world_size)

    @hookimpl
    def distgpu_launch(self, plan: LaunchPlan, host: Host) -> Result | None:
        if self._assign is None:
            return None
        try:
            return self._leader.run(self._assign, plan, self._services.launcher, host)
        except NodeLost as lost:
            raise BadInput(str(lost)) from None
        except NodeDeclined as declined:
            if declined.kind == "skipped":
                raise pytest_private.skip_at_item(str(declined)) from None
            if declined.kind == "refused":
                raise BadInput(str(declined)) from None
            raise pytest.fail.Exception(str(declined), pytrace=False) from None
