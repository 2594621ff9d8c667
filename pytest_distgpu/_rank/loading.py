"""Cleans up after importing the tests a second time.

The pytest process has run the same code, and it alone gets to `pytest_sessionfinish` and to the
exit handlers that undo it. Ranks that are forks of pytest never meet any of this.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

_directory = ""  # of the root template, which is removed however the run ends


def belongs_to(directory: str) -> None:
    """Names the root template, by its directory. Later calls, in its forks, change nothing."""
    global _directory
    _directory = _directory or directory


def use_for_multiprocessing() -> None:
    """Has multiprocessing keep its sockets in the template's directory.

    Else it makes a `pymp-*` directory (`multiprocessing.util.get_temp_dir`), which a killed rank
    leaves behind. The template's has a name of the same length, since a socket's path is limited.
    """
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = _directory


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """No rank will wait for the block's threads, and its temporary files will be removed."""
    # A mark in each name, unlike a list of the names, still works if this process is killed.
    module: Any = tempfile
    names = module._name_sequence
    module._name_sequence = map(f"{{}}{_mark_of(_directory)}".format, module._RandomNameSequence())
    try:
        with daemon_threads():
            yield
    finally:
        module._name_sequence = names


@contextlib.contextmanager
def daemon_threads() -> Iterator[None]:
    """Makes daemons of the threads that are started during the block."""
    start, active = threading.Thread.start, True

    def start_as_daemon(thread: threading.Thread) -> None:
        if active and thread.ident is None:
            thread.daemon = True
        start(thread)

    threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        active = False
        if threading.Thread.start is start_as_daemon:  # else a library has wrapped it in turn
            threading.Thread.start = start  # type: ignore[method-assign]


def remove_temporary_files(directory: str) -> None:
    """Those that loading made beside the directory of a template that has ended."""
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(directory)) as entries:
        for entry in [entry for entry in entries if _mark_of(directory) in entry.name]:
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.path, ignore_errors=True)
                else:
                    os.unlink(entry.path)


def _mark_of(directory: str) -> str:
    return "_dg" + os.path.basename(directory).rpartition("-")[2]
