"""The module that pytest loads. It imports little, since most runs have no distributed test."""

from __future__ import annotations

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from .._core import notices
from .._core import settings as _settings
from .._core.environment import RankReads
from .._item import SECOND_SESSION
from . import fixtures, marks, options
from .coordinator import Coordinator, Imports
from .hookspecs import ModeHooks
from .summary import Summary

_IMPORTS = pytest.StashKey[Imports]()
_HOOKS = pytest.StashKey[ModeHooks]()
_SETTINGS = pytest.StashKey[_settings.Settings]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add(parser)
    # The earliest hook: conftest files and later plugins are imported after it.
    config: Any = pluginmanager.get_plugin("pytestconfig")
    imports = config.stash[_IMPORTS] = Imports(tuple(sys.modules), RankReads().start())
    config.add_cleanup(imports.reads.stop)
    config.stash[_HOOKS] = ModeHooks()


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    if not early_config.pluginmanager.has_plugin(SECOND_SESSION):
        _load_modes(early_config).hook.distgpu_before_conftests(config=early_config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    for line in (*marks.MARKS.values(), marks.LABEL_HELP):
        config.addinivalue_line("markers", line)
    fixtures.register(config)
    with contextlib.suppress(OSError):
        tempfile.gettempdir()  # our copy settles on a directory before any test can move it
    settings = config.stash[_SETTINGS] = options.read(config)
    _settings.active.append(settings)
    config.add_cleanup(_end_run)
    if config.pluginmanager.has_plugin(SECOND_SESSION):
        config.stash[_IMPORTS].reads.stop()
        return
    debug_log = None
    if settings.debug:
        from .._core import debug

        debug_log, stop = debug.start()
        config.add_cleanup(stop)
    config.pluginmanager.register(Summary(debug_log), "distgpu-summary")
    if settings.once or settings.per_rank:
        from .fixture_names import FixtureNames

        config.pluginmanager.register(FixtureNames(settings), "distgpu-fixture-names")
    coordinator = Coordinator(config, settings, _load_modes(config), config.stash[_IMPORTS])
    coordinator.register(coordinator, "distgpu-coordinator")
    coordinator.hook.distgpu_configure(services=coordinator)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    node, settings = metafunc.definition, metafunc.config.stash[_SETTINGS]
    if marks.asks_for_us(node, settings) and not marks.obstacle(node):
        from . import requirements

        requirements.expand_sizes(metafunc, settings)


def _load_modes(config: pytest.Config) -> ModeHooks:
    hooks = config.stash[_HOOKS]
    for name in options.modes(config):
        if not hooks.has_plugin(name):
            hooks.register(importlib.import_module(f".._modes.{name}.plugin", __package__), name)
    return hooks


def _end_run() -> None:
    for close in _settings.at_end_of_run:
        close()
    _settings.active.pop()
    notices.end_run()
