"""Whether code that was imported before this plugin has read its rank, which a fork would keep.

pytest loads installed plugins in no set order, and a read of a variable leaves no trace. So a new
interpreter imports the earlier plugins, and is watched. pytest's cache keeps the answer until one
of their files changes.
"""

from __future__ import annotations

import hashlib
import importlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Sequence

import pytest

from .._core.environment import OWN_MODULES, RankReads, file_of, is_library

_LIMIT = 120  # seconds
_CACHE_KEY = "distgpu/earlier-imports"
_HARNESS = (
    "__main__",
    "__mp_main__",
    "pytest",
    "_pytest",
    "pluggy",
    "pytest_distgpu",
    "_distgpu_private",
)
_WATCH = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as one; one.watch_imports()"


def rank_read(config: pytest.Config, modules: Sequence[str]) -> str | None:
    """Names what may have read its rank among `modules`, which are in the order of `sys.modules`.

    Any of the user's own may have. Those are not imported again, since they may do anything.
    """
    files = {name: file for name in modules if os.path.isabs(file := file_of(name))}
    for name, file in files.items():
        is_ours = name in ("__main__", "__mp_main__") or name.startswith(OWN_MODULES)
        if not is_ours and not is_library(file):
            return f"{name} was imported before this plugin could see whether it reads its rank"
    # What comes before pytest is Python's start-up, unless a script has called pytest.main().
    by_script = not is_library(main := file_of("__main__")) and main.endswith(".py")
    early = itertools.dropwhile(lambda name: name != "pytest" and not by_script, files)
    skipped = {*sys.stdlib_module_names, *_HARNESS}
    names = [name for name in early if name.partition(".")[0] not in skipped]
    if not names:
        return None
    try:
        return _cached_read(config, names, [files[name] for name in names])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return "an earlier plugin could not be watched; -p distgpu loads this one first"


def _cached_read(config: pytest.Config, names: list[str], files: list[str]) -> str | None:
    versions = [(file, os.stat(file).st_mtime_ns) for file in files]
    key = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
    cache: pytest.Cache | None = getattr(config, "cache", None)  # none under -p no:cacheprovider
    answers: dict[str, str | None] = cache.get(_CACHE_KEY, {}) if cache else {}
    if key not in answers:
        command, given = [sys.executable, "-c", _WATCH, *map(str, sys.path)], json.dumps(names)
        done = subprocess.run(
            command, input=given.encode(), capture_output=True, check=True, timeout=_LIMIT
        )
        answers = {key: json.loads(done.stdout.splitlines()[-1])}
        if cache:
            cache.set(_CACHE_KEY, answers)
    return answers[key]


def watch_imports() -> None:
    """Runs in the new interpreter. Imports the modules that stdin lists, and prints the answer."""
    reads = RankReads().start()
    for name in json.load(sys.stdin):
        importlib.import_module(name)
    print(f"\n{json.dumps(reads.first)}", flush=True)
    os._exit(0)  # their exit handlers and threads are for the pytest process
