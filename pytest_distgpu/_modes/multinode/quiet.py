"""Keeps a follower from printing, and off the files that node 0 may share with it."""

from __future__ import annotations

import os
import tempfile

import pytest

from ..._item import pytest_private
from .cluster.torchrun import Place
from .node import BY_CACHE

_REPORT_FILES = ("xmlpath", "htmlpath", "report_log", "pastebin")
_LEADERS_ONLY = ("_cov", "lfplugin", "nfplugin", "stepwiseplugin")  # plugins that write files


class Quiet:
    """A follower's plugin that turns its terminal, reports and caches off."""

    def __init__(self, config: pytest.Config, place: Place) -> None:
        self._node = place.node
        self._scratch = tempfile.TemporaryDirectory(prefix="distgpu-")
        config.add_cleanup(self._scratch.cleanup)
        # pytest-cov is about to erase the data files that it finds.
        patch = pytest.MonkeyPatch()
        patch.setenv("COVERAGE_FILE", f"{self._scratch.name}/coverage")
        config.add_cleanup(patch.undo)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        options = vars(config.option)
        off = (*_REPORT_FILES, *BY_CACHE, "cacheclear")
        options.update({name: None for name in off if name in options}, maxfail=0)
        if options.get("basetemp"):  # pytest empties it
            options["basetemp"] = f"{os.path.abspath(options['basetemp'])}-node{self._node}"
        if "log_file" in options and (options["log_file"] or config.getini("log_file")):
            # Not off: its ranks would stop sending their records for node 0's file.
            options["log_file"] = f"{self._scratch.name}/log"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        pytest_private.mute_terminal(session.config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in filter(plugins.has_plugin, _LEADERS_ONLY):
            plugins.unregister(name=name)
