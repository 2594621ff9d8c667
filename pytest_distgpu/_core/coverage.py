"""Ranks measure their own coverage and send it to the process that reports it."""

from __future__ import annotations

import json
import os
import sys
import warnings
from typing import Any

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "relative_files", "cover_pylib")


def _running() -> Any:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module and hasattr(module, "Coverage") else None


def options() -> str | None:
    """What a rank needs to measure as this process does, if it does."""
    running = _running()
    if running is None:
        return None
    values = {name: running.get_option(f"run:{name}") for name in _OPTIONS}
    # Where it was when it started: relative paths in its settings begin there.
    root = sys.modules["coverage.files"].relative_directory()
    return json.dumps({"file": running.config.config_file or False, "run": values, "root": root})


def stop_inherited() -> None:
    while running := _running():
        running.stop()


def start(settings: str) -> Any:
    import coverage

    parsed = json.loads(settings)
    here = os.getcwd()
    os.chdir(parsed["root"])
    measuring = coverage.Coverage(data_file=None, config_file=parsed["file"])
    for name, value in parsed["run"].items():
        measuring.set_option(f"run:{name}", value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the pytest process gives the same ones
        measuring.start()
    os.chdir(here)
    return measuring


def collect(measuring: Any) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = measuring.get_data()
    read = data.arcs if data.has_arcs() else data.lines
    files = {file: found for file in data.measured_files() if (found := read(file))}
    return json.dumps({"arcs": data.has_arcs(), "files": files})


def merge(collected: str) -> None:
    running = _running()
    parsed = json.loads(collected)
    if running is None or not parsed["files"]:
        return
    # get_data() would walk the whole source tree each time, and warn that nothing ran yet.
    data = running._data if hasattr(running, "_data") else running.get_data()
    if parsed["arcs"]:
        data.add_arcs({file: set(map(tuple, arcs)) for file, arcs in parsed["files"].items()})
    else:
        data.add_lines(parsed["files"])
