"""The private hooks through which a mode changes what the plugin does.

A mode is the module `_modes/NAME/plugin.py`, which is registered when its option is on. The hooks
have a plugin manager of their own, so that no conftest file can come to depend on them.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import pytest

    from .._core.settings import Settings
    from .._launch.devices.choice import Inventory
    from .._launch.plan import Host, LaunchPlan, Result
    from .coordinator import Coordinator
    from .requirements import Requirements

_PROJECT = "distgpu"
hookspec = pluggy.HookspecMarker(_PROJECT)
hookimpl = pluggy.HookimplMarker(_PROJECT)


class Plugin:
    """The base of a plugin that has cached properties, which must not run before they are needed.

    To find fixtures, pytest 8.1 reads every attribute that `dir()` lists.
    """

    def __dir__(self) -> list[str]:
        kind, lazy = type(self), functools.cached_property
        return [n for n in super().__dir__() if not isinstance(getattr(kind, n, None), lazy)]


class Hooks(pluggy.PluginManager):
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
def distgpu_configure(coordinator: Coordinator) -> None:
    """Registers the mode's objects, with `coordinator.register`."""


@hookspec(firstresult=True)
def distgpu_requirements(item: pytest.Item, settings: Settings) -> Requirements | None:
    """Says what a test needs, or raises BadInput. None leaves the test to its marks."""


@hookspec(firstresult=True)
def distgpu_inventory() -> Inventory | None:
    """Says what the current test can be given. None stands for this machine."""


@hookspec(firstresult=True)
def distgpu_launch(plan: LaunchPlan, host: Host) -> Result | None:
    """Runs a plan's ranks. None leaves that to this machine's launcher."""
