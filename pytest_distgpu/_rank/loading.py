"""Cleans up after importing the tests a second time.

The pytest process has run the same code, and it alone gets to `pytest_sessionfinish` and to the
exit handlers that undo it. Ranks that are forks of pytest never meet any of this.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

_mark = ""  # ends the name of each temporary file that loading makes


def belongs_to(directory: str) -> None:
    """Names the template, by its directory, whose end is that of what this process loads."""
    global _mark
    _mark = _mark or _mark_of(directory)


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """No rank will wait for the block's threads, and its temporary files will be removed."""
    start = threading.Thread.start

    def start_as_daemon(thread: threading.Thread) -> None:
        if loading and thread.ident is None:
            thread.daemon = True
        start(thread)

    # A mark in each name, unlike a list of the names, still works if this process is killed.
    module: Any = tempfile
    names = module._name_sequence
    module._name_sequence = map(f"{{}}{_mark}".format, module._RandomNameSequence())
    threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
    loading = True
    try:
        yield
    finally:
        loading, module._name_sequence = False, names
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
