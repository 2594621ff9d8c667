"""The plugin in the pytest process: finds the tests that are ours, and hands them on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from .._core import settings as _settings
from .._core.environment import RankReads
from .._core.errors import BadInput
from .._core.settings import Settings
from .._item import LABEL, pytest_private
from . import marks, summary
from .hookspecs import ModeHooks, Plugin, hookimpl

# Imported once a test needs them.
if TYPE_CHECKING:
    from .._launch.devices.choice import Inventory, Placement
    from .._launch.launcher import Launcher
    from .._launch.plan import Host, LaunchPlan, Result
    from .requirements import Requirements
    from .runner import Runner
    from .stand_in import StandIn

_SUMMARY_LINES = pytest.StashKey[list[str]]()
_OBSTACLE = pytest.StashKey[str]()


@dataclass(frozen=True)
class Imports:
    """What tells whether the pytest process has read a rank's variables while it imported."""

    unwatched: tuple[str, ...]  # the modules that were there before `reads` began
    reads: RankReads


@dataclass(frozen=True)
class _Known:
    """A test's requirements, with what they were worked out from."""

    requirements: Requirements | None
    basis: list[int | str]  # the ids of its marks, and the names of its fixtures
    marks: list[pytest.Mark]  # held, so that no other object gets one of those ids


_REQUIREMENTS = pytest.StashKey[_Known]()


class Coordinator(Plugin):
    """Implements pytest's hooks, gives ours their defaults, and is the modes' `Services`."""

    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        hooks: ModeHooks,
        imports: Imports,
    ) -> None:
        self.config, self.settings, self.hook = config, settings, hooks.hook
        self._hooks, self._imports = hooks, imports
        self._stand_in: StandIn | None = None  # of the current test

    def register(self, plugin: object, name: str) -> None:
        """Adds an object's hooks, both pytest's and ours."""
        self.config.pluginmanager.register(plugin, name)
        self._hooks.register(plugin, name)

    @functools.cached_property
    def runner(self) -> Runner:
        from .runner import Runner

        return Runner(self)

    @property
    def launcher(self) -> Launcher:
        return self.runner.launcher

    def launch(self, item: pytest.Function, wanted: Requirements, placement: Placement) -> Result:
        __tracebackhide__ = True
        return self.runner.launch(item, wanted, placement, wanted.needs.world_size or 0)

    def requirements(self, item: pytest.Item) -> Requirements | None:
        """What a test needs, or None if it is an ordinary test. Raises BadInput.

        It is worked out once, and again only if a hook changes the test's marks or fixtures.
        """
        if not self._may_be_ours(item):
            return None
        if obstacle := marks.obstacle(item):
            raise BadInput(obstacle)
        ours = [mark for mark in item.iter_markers() if mark.name in marks.MARKS]
        basis = [*map(id, ours), *getattr(item, "fixturenames", ())]
        known = item.stash.get(_REQUIREMENTS, None)
        if known is None or known.basis != basis:
            found = self.hook.distgpu_requirements(item=item, settings=self.settings)
            known = item.stash[_REQUIREMENTS] = _Known(found, basis, ours)
        return known.requirements

    def world_size(self, item: pytest.Item | None) -> int:
        """The number of ranks that a test is expected to start."""
        with contextlib.suppress(BadInput):
            if item and (wanted := self.requirements(item)):
                if wanted.launches_itself:
                    return self.settings.world_size  # a guess: only its setUp will tell
                return wanted.needs.world_size or 0
        return 0

    def inventory(self) -> Inventory:
        """What the current test can be given."""
        found: Inventory = self.hook.distgpu_inventory()
        return found

    def add_summary_lines(self, item: pytest.Item, *lines: str) -> None:
        """Adds to the run's summary. It works until the test's teardown is reported."""
        item.stash[_SUMMARY_LINES].extend(lines)

    @hookimpl(trylast=True)
    def distgpu_requirements(self, item: pytest.Item, settings: Settings) -> Requirements | None:
        from . import requirements

        return requirements.read(item, settings)

    @hookimpl(trylast=True)
    def distgpu_inventory(self) -> Inventory:
        from .._launch.devices import inventory

        return inventory.take()

    @hookimpl(trylast=True)
    def distgpu_launch(self, plan: LaunchPlan, host: Host) -> Result:
        return self.runner.launcher.run(plan, host)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._label([item], selected=False)  # for other plugins to see

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        # The hooks of any other plugin may make a test distributed.
        if LABEL in self.config.getoption("markexpr", ""):
            pytest_private.call_just_before(
                self.config, "pytest_collection_modifyitems", self, "mark"
            )
        return (yield)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self.config.getoption("markexpr", ""):
            self._label(items, selected=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._label(session.items, selected=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._imports.reads.stop()
        if self._runs_tests and any(map(self.world_size, session.items)):
            # What keeps torch from loading is raised again for each test that needs it.
            with contextlib.suppress(ImportError, OSError):
                self.runner.fork_template(session, self._imports)
        return (yield)

    # Outermost, so that waiting for a lease does not count against pytest-timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        with contextlib.ExitStack() as stack:
            item.stash[_SUMMARY_LINES] = [
                f"the project's own {name!r} mark on {{}} was left alone; "
                "-p distgpu or distgpu_claim_marks = true acts on it"
                for name in sorted(marks.left_alone(item, self.settings))
            ]
            stack.callback(item.stash.__delitem__, _SUMMARY_LINES)
            stack.callback(setattr, _settings, "summary_lines", _settings.summary_lines)
            _settings.summary_lines = item.stash[_SUMMARY_LINES]
            if self._runs_tests and self._may_be_ours(item):
                if obstacle := marks.obstacle(item):
                    item.stash[_OBSTACLE] = obstacle
                else:
                    self._stand_in = stack.enter_context(self.runner.take_over(item, nextitem))
                    stack.callback(setattr, self, "_stand_in", None)
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _OBSTACLE in item.stash:
            from . import fallback

            fallback.decide(item, self.settings, item.stash[_OBSTACLE])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        return self._stand_in.make_report(call) if self._stand_in else None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_last(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "teardown":
            summary.attach(report, item.stash.get(_SUMMARY_LINES, []))
        if _OBSTACLE in item.stash and call.when == "setup" and hasattr(report, "wasxfail"):
            report.outcome = "failed"  # no xfail hides a test that never ran
            del report.wasxfail
        stand_in = self._stand_in
        if stand_in and stand_in.raised(call) and self.config.getoption("usepdb", False):
            call.excinfo = None  # the debugger has opened in the rank; here it has nothing to show
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self) -> Generator[None, object, object]:
        value = yield
        if self._stand_in and self.config.getoption("setupshow", False):
            from . import host

            host.write(self.config, " [pytest process]")
        return value

    @property
    def _runs_tests(self) -> bool:
        option = self.config.option
        return not option.collectonly and not getattr(option, "setupplan", False)

    def _label(self, items: list[pytest.Item], selected: bool) -> None:
        for item in filter(self._may_be_ours, items):
            from . import labels

            labels.update(item, self, selected=selected)

    def _may_be_ours(self, item: pytest.Item) -> bool:
        return bool(self.settings.modes) or marks.asks_for_us(item, self.settings)
