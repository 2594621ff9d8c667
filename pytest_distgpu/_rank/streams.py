"""Points everything that a rank prints, from Python or C, at its two pipes."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterator, Mapping

from .._core.messages import PHASE_MARK
from .._core.procfs import libc

# Descriptors that stand for stdout (1) and stderr (2) too: log handlers made while pytest
# captured hold its capture files.
aliases: dict[int, int] = {}
_pipes: list[int] = []
_LINE_BUFFERED = 1


def connect(stdout: int, stderr: int) -> None:
    _pipes[:] = stdout, stderr
    for fd, target in {1: 1, 2: 2, **aliases}.items():
        os.dup2(_pipes[target - 1], fd, inheritable=fd <= 2)
    sys.stdout, sys.stderr = _unbuffered(sys.__stdout__, 1), _unbuffered(sys.__stderr__, 2)
    with contextlib.suppress(ValueError):  # the symbol has another name on macOS
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)


def _unbuffered(original: object, fd: int) -> io.TextIOWrapper:
    if isinstance(original, io.TextIOWrapper) and not original.closed:
        original.reconfigure(line_buffering=True)
    raw = io.FileIO(fd, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # closed or replaced by the test
            stream.flush()  # type: ignore[union-attr]
    libc.fflush(None)


@contextlib.contextmanager
def redirected(sources: Mapping[int, int]) -> Iterator[None]:
    """During the block, each of these descriptors stands for its source."""
    with contextlib.ExitStack() as undo:
        flush()
        for fd, source in sources.items():
            undo.callback(os.close, saved := os.dup(fd))
            undo.callback(os.dup2, saved, fd)
            os.dup2(source, fd)
        undo.callback(flush)
        yield


def mark_phase() -> None:
    for fd in _pipes:
        os.write(fd, PHASE_MARK)
