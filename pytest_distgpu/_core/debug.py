"""The log of `--distgpu-debug`: one file, to which all of the harness's processes append."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable

_VARIABLE = "_DISTGPU_DEBUG_LOG"  # takes the path to xdist's workers, templates and ranks

# Made by hand, so that it is outside the tree of loggers which tests configure and capture.
log = logging.Logger("distgpu")
log.disabled = True


def start() -> tuple[str, Callable[[], None]]:
    """Turns the log on, here and in new processes. Returns its path, and a way to turn it off."""
    if path := os.environ.get(_VARIABLE):
        return path, lambda: None
    descriptor, path = tempfile.mkstemp(".log", "distgpu-debug-")
    os.close(descriptor)
    os.environ[_VARIABLE] = path
    handler = _write_to(path)

    def stop() -> None:
        os.environ.pop(_VARIABLE, None)
        log.disabled = True
        log.removeHandler(handler)
        handler.close()

    return path, stop


def _write_to(path: str) -> logging.Handler:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s pid %(process)d %(module)s: %(message)s"))
    log.addHandler(handler)
    log.disabled = False
    return handler


if _VARIABLE in os.environ:
    _write_to(os.environ[_VARIABLE])
