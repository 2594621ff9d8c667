"""The launchers of this process. Marked tests, `run()` and `run_script()` share the main one.

A launcher runs one job at a time. So a call from another thread, or from a fixture that a running
rank has asked for, borrows an extra one.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from .._core import procfs
from .._core import settings as _settings
from .launcher import Launcher

# By the depth of their run in `settings.active`, since one pytest run may start another.
_main: dict[int, Launcher] = {}
_extra: dict[int, list[Launcher]] = {}  # those that are idle
procfs.in_forks(_main.clear)
procfs.in_forks(_extra.clear)


def main() -> Launcher:
    """The launcher of the current pytest run, or of this process if it has none."""
    depth = len(_settings.active)
    if depth not in _main:
        _main[depth] = _new()
    return _main[depth]


@contextlib.contextmanager
def borrow() -> Iterator[Launcher]:
    """A launcher for one job: the main one, if this is the main thread and it is free."""
    if threading.current_thread() is threading.main_thread() and main().is_free:
        yield main()
        return
    idle = _extra.setdefault(len(_settings.active), [])
    try:
        launcher = idle.pop()
    except IndexError:
        launcher = _new()
    try:
        yield launcher
    finally:
        idle.append(launcher)


def _new() -> Launcher:
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
    return Launcher(_settings.active[-1], workers)


def _close() -> None:
    """Closes the launchers of the innermost run."""
    depth = len(_settings.active)
    for launcher in filter(None, [_main.pop(depth, None), *_extra.pop(depth, ())]):
        launcher.close()


atexit.register(_close)
_settings.at_end_of_run.append(_close)
