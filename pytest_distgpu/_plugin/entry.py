"""The module that pytest loads."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .. import _api
from .._core import settings as _settings
from .._core.environment import RankReads
from .._item import rank_session
from . import fixtures, marks, options
from .coordinator import Coordinator
from .summary import Summary

_READS = pytest.StashKey[RankReads]()
_EARLIER = pytest.StashKey[tuple[str, ...]]()
_SETTINGS = pytest.StashKey[_settings.Settings]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add(parser)
    # The earliest hook: conftest files and later plugins are imported after it.
    config: Any = pluginmanager.get_plugin("pytestconfig")
    config.stash[_EARLIER] = tuple(sys.modules)
    config.stash[_READS] = RankReads().start()
    config.add_cleanup(config.stash[_READS].stop)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    # First, since it takes torchrun's variables out of the environment.
    if not rank_session.is_booting and options.value(early_config, "multinode"):
        _mode("multinode").before_conftests(early_config)
    if not rank_session.is_booting and (size := options.value(early_config, "unmarked")):
        _mode("unmarked").before_conftests(early_config, size)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    for line in marks.MARKS.values():
        config.addinivalue_line("markers", line)
    fixtures.register(config)
    settings = config.stash[_SETTINGS] = options.read(config)
    _settings.active.append(settings)
    config.add_cleanup(_settings.active.pop)  # type: ignore[arg-type]
    if rank_session.is_booting:
        config.stash[_READS].stop()
        return
    config.add_cleanup(_api.close_launchers)
    coordinator = Coordinator(config, settings, config.stash[_READS], config.stash[_EARLIER])
    config.pluginmanager.register(coordinator, "distgpu-coordinator")
    config.pluginmanager.register(Summary(), "distgpu-summary")
    for name in ("torch_suites", "unmarked", "multinode"):
        if getattr(settings, name):
            _mode(name).register(coordinator)


def _mode(name: str) -> Any:
    """Imported only when its option is on: these need torch."""
    return importlib.import_module(
        f"pytest_distgpu._modes.{name}" + ".plugin" * (name != "multinode")
    )


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks.expand_sizes(metafunc, metafunc.config.stash[_SETTINGS])
