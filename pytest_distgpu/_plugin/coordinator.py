"""The plugin in the pytest process: decides what becomes of each test, and launches its ranks."""

from __future__ import annotations

import contextlib
import functools
import pickle
import unittest
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from .._core.environment import RankReads, may_have_read
from .._core.errors import BadInput
from .._core.settings import Settings
from .._item import pytest_private, rank_session
from .._launch.devices import choice, inventory
from .._launch.devices.choice import Inventory, Needs, Placement, Unavailable
from .._launch.plan import Plan, Result
from .._launch.supervisor import blank_result
from .._unittest.case_needs import DISTRIBUTED
from . import fixtures, host, jobs, marks, summary
from .marks import Request
from .stand_in import StandIn

if TYPE_CHECKING:
    from .._launch.launcher import Launcher

_STAND_IN = pytest.StashKey[StandIn]()
_FACTS = pytest.StashKey[list[str]]()


class Coordinator:
    def __init__(
        self, config: pytest.Config, settings: Settings, reads: RankReads, unwatched: Sequence[str]
    ) -> None:
        """`unwatched` are the modules that were imported before `reads` began."""
        self.config, self.settings = config, settings
        # Other kinds of test, and other machines, come in through these.
        self.readers: list[Callable[[pytest.Item, Settings], Request | None]] = [marks.read]
        self.inventory: Callable[[], Inventory] = inventory.take
        self.run_plan: Callable[[Plan, host.ItemHost, Result], object] = self._run_here
        self._reads, self._unwatched = reads, unwatched
        self._indexes: dict[pytest.Item, int] = {}
        self._boot: rank_session.Boot | None = None

    @functools.cached_property
    def launcher(self) -> Launcher:
        from .._launch.launcher import Launcher  # filelock is slow to import

        workers = getattr(self.config, "workerinput", {}).get("workercount", 1)
        launcher = Launcher(self.settings, workers)
        self.config.add_cleanup(launcher.close)
        return launcher

    def request(self, item: pytest.Item) -> Request | None:
        return next(filter(None, (read(item, self.settings) for read in self.readers)), None)

    def facts(self, item: pytest.Item) -> list[str]:
        """Lines for the summary, which may be added to until the test's teardown."""
        return item.stash[_FACTS]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._reads.stop()
        option = self.config.option
        runs = not option.collectonly and not getattr(option, "setupplan", False)
        if runs and any(map(self._size, session.items)):
            inventory.take()  # imports torch, for the template to inherit
            self._indexes = {item: index for index, item in enumerate(session.items)}
            adopt = functools.partial(rank_session.adopt, session, self)
            names = (getattr(p, "__name__", "") for p in self.config.pluginmanager.get_plugins())
            plugins = {name.partition(".")[0] for name in names} - {"_pytest"}
            read = self._reads.first or may_have_read(self._unwatched, plugins)
            self.launcher.templates.fork_this_process(adopt, read)
        return (yield)

    # Outermost, so that waiting for a lease does not count against pytest-timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        facts = [
            f"the project's own {name!r} mark on {{}} was left alone; "
            "-p distgpu or distgpu_claim_marks = true acts on it"
            for name in sorted(marks.left_alone(item, self.settings))
        ]
        with contextlib.ExitStack() as stack:
            runs = not getattr(self.config.option, "setupplan", False)
            if runs and (launch := self._decide(item, nextitem, facts, stack)):
                item.stash[_STAND_IN] = StandIn(item, launch, self.settings.jitter)
                stack.callback(item.stash.__delitem__, _STAND_IN)
                stack.enter_context(item.stash[_STAND_IN].in_place())
            item.stash[_FACTS] = facts
            stack.callback(item.stash.__delitem__, _FACTS)
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> pytest.TestReport | None:
        stand_in = item.stash.get(_STAND_IN, None)
        return stand_in.make_report(call) if stand_in else None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_last(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "teardown" and (facts := item.stash.get(_FACTS, None)):
            summary.attach(report, facts)
        stand_in = item.stash.get(_STAND_IN, None)
        if stand_in and stand_in.raised(call) and self.config.getoption("usepdb", False):
            call.excinfo = None  # the debugger has opened in the rank; here it has nothing to show
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        value = yield
        if (
            self.config.getoption("setupshow", False)
            and _STAND_IN in pytest_private.item_of(request).stash
        ):
            host.write(self.config, " [pytest process]")
        return value

    def _size(self, item: pytest.Item | None) -> int:
        with contextlib.suppress(BadInput):
            request = self.request(item) if item else None
            return (request.needs.world_size or request.later) if request else 0
        return 0

    def _decide(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        facts: list[str],
        stack: contextlib.ExitStack,
    ) -> Callable[[], Result] | None:
        """What stands in for the test's setup, or None if the test runs here as it is."""
        try:
            request = self.request(item)
            if request is None or pytest_private.is_skipped(item):
                return None
            if reason := _unittest_skip(item):
                return _raising(pytest_private.skip_at_item(reason))
            placement = self._place(request.needs)
        except BadInput as error:
            return _raising(error)
        if isinstance(placement, Unavailable):
            if placement.for_lack_of_gpus:
                facts.append(f"{{}} {'failed' if placement.fail else 'skipped'} for lack of GPUs")
            failure = BadInput if placement.fail else pytest_private.skip_at_item
            return _raising(failure(placement.reason))
        if request.needs.gpus and not placement.gpus:
            facts.append("{} that asked for GPUs ran on CPU (--distgpu-missing-gpu=cpu)")
        if request.needs.world_size:
            assert isinstance(item, pytest.Function)
            return functools.partial(self.launch, item, request, placement, nextitem, facts)
        if placement.gpus:
            from .._launch.devices import claims

            tell = functools.partial(host.write_line, self.config)
            stack.enter_context(
                claims.gpus(placement.gpus, item.nodeid, tell, for_all_threads=True)
            )
        return None

    def _place(self, needs: Needs) -> Placement | Unavailable:
        only_asan = needs == Needs(skip_if_asan=True)  # no reason to import torch
        machine = Inventory(asan=inventory.asan()) if only_asan else self.inventory()
        return choice.choose(needs, machine, self.settings)

    def launch(
        self,
        item: pytest.Function,
        request: Request,
        placement: Placement,
        nextitem: pytest.Item | None,
        facts: list[str],
    ) -> Result:
        __tracebackhide__ = True
        settings, templates = self.settings, self.launcher.templates
        if item not in self._indexes:
            templates.rule_out_fork("a test became distributed after collection")
        self._boot = self._boot or rank_session.Boot.of(item.session)
        forked = templates.will_fork(request.ranked)
        index = self._indexes.get(item, -1)
        job = jobs.make(item, index, settings, request.unmarked, forked, facts)
        plan = Plan(
            name=f"{item.parent.nodeid}::{item.name}" if item.parent else item.name,
            world_size=request.needs.world_size or 1,
            placement=placement,
            job=pickle.dumps(request.wrap(job) if request.wrap else job),
            timeout=self._take_over_timeout(item, request),
            check=request.keywords.check is not False and not settings.no_check,
            steps=jobs.steps(item, self._boot),
            ranked=request.ranked,
            reuse=settings.reuse and not request.wrap,
            exits_expected=request.exits_expected,
            outlast_skips=request.unmarked,
            wants_group=fixtures.uses_with_comms(item) or hasattr(item.function, DISTRIBUTED),
        )
        self.launcher.upcoming = self._size(nextitem)
        item_host = host.ItemHost(self.config, functools.partial(jobs.serve, item))
        result = blank_result(plan)
        try:
            self.run_plan(plan, item_host, result)
        finally:
            item_host.finish()
        route = self.launcher.route
        facts.append(f"{{}} on {placement.device} with {placement.backend}, start: {route}")
        facts += result.notices
        return result

    def _run_here(self, plan: Plan, item_host: host.ItemHost, result: Result) -> None:
        self.launcher.run(plan, item_host, result)

    def _take_over_timeout(self, item: pytest.Item, request: Request) -> float:
        """pytest-timeout's limit holds too, but ours can show each rank's stack."""
        own = request.keywords.timeout or self.settings.timeout
        other = pytest_private.timeout_plugin_seconds(item)
        if other:
            self.config.hook.pytest_timeout_cancel_timer(item=item)
        return min(filter(None, (own, other)), default=self.settings.seconds)


def _raising(error: BaseException) -> Callable[[], Result]:
    def launch() -> Result:
        __tracebackhide__ = True
        raise error

    return launch


def _unittest_skip(item: pytest.Item) -> str | None:
    if isinstance(item, pytest.Function) and item.cls and issubclass(item.cls, unittest.TestCase):
        for owner in (item.cls, item.function):
            if getattr(owner, "__unittest_skip__", False):
                return getattr(owner, "__unittest_skip_why__", "") or "skipped"
    return None
