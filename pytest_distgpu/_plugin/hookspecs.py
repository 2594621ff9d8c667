"""The interface between the plugin and its modes: the hooks they implement, and what they may call.

A mode is the module `_modes/NAME/plugin.py`, which is registered when its option is on. The hooks
have a plugin manager of their own, so that no conftest file can come to depend on them.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    import pytest

    from .._core.settings import Settings
    from .._launch.devices.choice import Inventory, Placement
    from .._launch.launcher import Launcher
    from .._launch.plan import Host, LaunchPlan, Result
    from .requirements import Requirements

_PROJECT = "distgpu"
hookspec = pluggy.HookspecMarker(_PROJECT)
hookimpl = pluggy.HookimplMarker(_PROJECT)


class Services(Protocol):
    """All that a mode may ask of the plugin."""

    config: pytest.Config
    settings: Settings

    @property
    def launcher(self) -> Launcher:
        """Starts ranks on this machine."""

    def register(self, plugin: object, name: str) -> None:
        """Adds an object's hooks, both pytest's and ours."""

    def requirements(self, item: pytest.Item) -> Requirements | None:
        """What a test needs, or None if it is an ordinary test. Raises BadInput."""

    def inventory(self) -> Inventory:
        """The devices that the current test can be given."""

    def launch(self, item: pytest.Function, wanted: Requirements, placement: Placement) -> Result:
        """Runs ranks for a test that itself stays in the pytest process."""

    def add_summary_lines(self, item: pytest.Item, *lines: str) -> None:
        """Adds to the run's summary. It works until the test's teardown is reported."""


class Plugin:
    """The base of a plugin that has properties, which must not run before they are needed.

    To find fixtures, pytest 8.1 reads every attribute that `dir()` lists.
    """

    def __dir__(self) -> list[str]:
        kind, lazy = type(self), (property, functools.cached_property)
        return [n for n in super().__dir__() if not isinstance(getattr(kind, n, None), lazy)]


class ModeHooks(pluggy.PluginManager):
    """The modes of one run, and the objects that they have registered."""

    def __init__(self) -> None:
        super().__init__(_PROJECT)
        self.add_hookspecs(sys.modules[__name__])

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # pluggy would read every attribute, and so run each property.
        return super().parse_hookimpl_opts(plugin, name) if name.startswith("distgpu_") else None


@hookspec
def distgpu_before_conftests(config: pytest.Config) -> None:
    """Prepares the pytest process. It is not called if a conftest file loaded the plugin."""


@hookspec
def distgpu_configure(services: Services) -> None:
    """Registers the mode's objects, with `services.register`."""


@hookspec(firstresult=True)
def distgpu_requirements(item: pytest.Item, settings: Settings) -> Requirements | None:
    """Says what a test needs, or raises BadInput. None leaves the test to its marks.

    The answer is kept until the test's marks or fixtures change.
    """


@hookspec(firstresult=True)
def distgpu_inventory() -> Inventory | None:
    """Says what the current test can be given. None stands for this machine."""


@hookspec(firstresult=True)
def distgpu_launch(plan: LaunchPlan, host: Host) -> Result | None:
    """Runs a plan's ranks. None leaves that to this machine's launcher."""
