"""Decides what becomes of a test that is ours, and launches its ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import unittest
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from .._core.errors import BadInput, RankFailure
from .._item import pytest_private, rank_session
from .._item.locator import SessionItems
from .._launch.devices import choice, inventory
from .._launch.devices.choice import Inventory, Needs, Placement, Unavailable
from .._launch.plan import LaunchPlan, Result
from .._rank import open_files
from .._unittest.attributes import DISTRIBUTED
from . import earlier_imports, fixtures, host, jobs
from .fixture_values import FixtureValues
from .requirements import Requirements
from .stand_in import StandIn

if TYPE_CHECKING:
    from .._launch.launcher import Launcher
    from .coordinator import Coordinator, Imports


class Runner:
    """Places tests on devices, turns them into plans, and has those launched."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._config, self._settings = coordinator.config, coordinator.settings
        self._indexes: dict[pytest.Item, int] = {}  # in the session, when the template was forked
        self._boot: rank_session.Boot | None = None
        self._values = FixtureValues(self._config)

    @functools.cached_property
    def launcher(self) -> Launcher:
        from .._launch import launchers  # slow to import

        return launchers.main()

    def fork_template(self, session: pytest.Session, imports: Imports) -> None:
        """Forks this process, if that is safe, before any test or fixture has run in it."""
        inventory.take()  # imports torch, for the template to inherit
        self._indexes = {item: index for index, item in enumerate(session.items)}
        for item in filter(self._coordinator.world_size, session.items):
            self._values.watcher.expect(item)
        adopt = functools.partial(rank_session.adopt, session, self._coordinator)
        read = imports.reads.first or earlier_imports.rank_read(self._config, imports.unwatched)
        open_files.before_fork()
        self.launcher.templates.fork_this_process(adopt, read)

    @contextlib.contextmanager
    def take_over(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Iterator[StandIn | None]:
        """Puts a stand-in in the test's place, or yields None if it runs here as it is."""
        with contextlib.ExitStack() as stack:
            if self._settings.reuse and not self._coordinator.world_size(nextitem):
                stack.callback(self.launcher.release_gpus)
            try:
                launch = self._decide(item, nextitem, stack)
            except Exception as error:  # it fails this test, and not the run
                launch = _raising(error)
            if launch is None:
                yield None
            else:
                stand_in = StandIn(item, launch, self._settings.jitter)
                with stand_in.in_place():
                    yield stand_in

    def launch(
        self,
        item: pytest.Function,
        wanted: Requirements,
        placement: Placement,
        next_world_size: int,
    ) -> Result:
        """Runs a test on ranks."""
        __tracebackhide__ = True
        settings, templates, policy = self._settings, self.launcher.templates, wanted.policy
        if item not in self._indexes:
            templates.rule_out_fork("a test became distributed after collection")
        self._values.watcher.expect(item)
        self._boot = self._boot or rank_session.Boot.of(item.session, SessionItems(item.session))
        index = self._indexes.get(item, -1)
        job = jobs.make(item, index, settings, policy, templates.will_fork(policy), self._values)
        name = f"{item.parent.nodeid}::{item.name}" if item.parent else item.name
        size = wanted.needs.world_size or 1
        plan = dataclasses.replace(
            LaunchPlan.of(name, size, placement, wanted.wrap_job(job), wanted.keywords, settings),
            timeout=self._take_over_timeout(item, wanted),
            policy=policy,
            steps=jobs.steps(item, self._boot),
            reuse=bool(policy.keep_ranks_for) or (settings.reuse and policy.may_reuse_ranks),
            wants_group=fixtures.uses_with_comms(item) or hasattr(item.function, DISTRIBUTED),
            failure_expected=pytest_private.xfail_covering(item, RankFailure("")) is not None,
            next_world_size=next_world_size,
        )
        item_host = host.ItemHost(self._config, self._values.serve)
        try:
            result: Result = self._coordinator.hook.distgpu_launch(plan=plan, host=item_host)
        finally:
            item_host.finish()
            self._coordinator.add_summary_lines(item, *self._values.advice)
        return result

    def _decide(
        self, item: pytest.Item, nextitem: pytest.Item | None, stack: contextlib.ExitStack
    ) -> Callable[[], Result] | None:
        """What stands in for the test's setup, or None if the test runs here as it is."""
        say = functools.partial(self._coordinator.add_summary_lines, item)
        wanted = self._coordinator.requirements(item)
        if wanted is None or pytest_private.is_skipped(item):
            return None
        if reason := _unittest_skip(item):
            return _raising(pytest_private.skip_at_item(reason))
        machine = self._inventory(wanted.needs)
        needs = wanted.fit(wanted.needs, machine)
        placement = choice.choose(needs, machine, self._settings)
        if machine.gpu_problem and self._settings.device != "cpu":
            say(f"this machine has a GPU driver, but no GPU was used: {machine.gpu_problem}")
        if isinstance(placement, Unavailable):
            if placement.for_lack_of_gpus:
                say(f"{{}} {'failed' if placement.fail else 'skipped'} for lack of GPUs")
            failure = BadInput if placement.fail else pytest_private.skip_at_item
            return _raising(failure(placement.reason))
        if needs.gpus and not placement.gpus:
            say("{} that asked for GPUs ran on CPU (--distgpu-missing-gpu=cpu)")
        if placement.shared:
            say("the ranks of {} shared GPUs")
        if wanted.needs.world_size:
            if not isinstance(item, pytest.Function):
                raise BadInput("only a test function or method can run on ranks: drop world_size")
            return functools.partial(self._run_on_ranks, item, wanted, placement, machine, nextitem)
        if placement.gpus:
            from .._launch.devices import claims

            tell = functools.partial(host.write_line, self._config)
            try:
                lease = claims.gpus(placement.gpus, item.nodeid, tell, for_all_threads=True)
                stack.enter_context(lease)
            except OSError as error:
                raise BadInput(f"its GPUs could not be leased: {error}") from None
        return None

    def _inventory(self, needs: Needs) -> Inventory:
        return (
            Inventory(asan=inventory.asan()) if needs.only_asan else self._coordinator.inventory()
        )

    def _run_on_ranks(
        self,
        item: pytest.Function,
        wanted: Requirements,
        placement: Placement,
        machine: Inventory,
        nextitem: pytest.Item | None,
    ) -> Result:
        __tracebackhide__ = True
        result = self.launch(item, wanted, placement, self._coordinator.world_size(nextitem))
        start = f", start: {result.route}" if result.route else ""
        kind = "simulated " if placement.gpus and machine.simulated else ""
        line = f"{{}} on {kind}{placement.device} with {placement.backend}{start}"
        self._coordinator.add_summary_lines(item, line, *result.summary_lines)
        return result

    def _take_over_timeout(self, item: pytest.Item, wanted: Requirements) -> float:
        """The test's limit. pytest-timeout's holds too, but ours can show each rank's stack."""
        own = wanted.keywords.timeout or self._settings.timeout
        other = pytest_private.timeout_plugin_seconds(item)
        if other:
            self._config.hook.pytest_timeout_cancel_timer(item=item)
        return min(filter(None, (own, other)), default=self._settings.seconds)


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
