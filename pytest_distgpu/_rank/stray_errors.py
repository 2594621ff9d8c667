"""Exceptions that nothing can catch: those of threads, and unraisable ones, as in `__del__`.

pytest sees to them during a test's phases. We take over where it does not, and send them on.
"""

from __future__ import annotations

import gc
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from .._core.messages import StrayError
from . import context, errors

_replaced: list[tuple[Any, Any]] = []
_filters: list[Any] = []


def start(filters: Sequence[Any] = ()) -> None:
    """Starts sending stray errors to the supervisor.

    `filters` are the test's warning filters, which decide whether an unclosed file raises.
    """
    _filters[:] = filters
    _replaced.append((threading.excepthook, sys.unraisablehook))
    threading.excepthook, sys.unraisablehook = _in_thread, _unraisable


def stop() -> None:
    """Gives the hooks back, for a kept rank's next job."""
    while _replaced:
        threading.excepthook, sys.unraisablehook = _replaced.pop()


def collect_garbage() -> None:
    """Runs the finalizers of what the test left in reference cycles."""
    with warnings.catch_warnings():
        if _filters:
            warnings.filters[:] = _filters  # type: ignore[index]
        gc.collect()


def _in_thread(event: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(event)
    if event.exc_value and not isinstance(event.exc_value, SystemExit):
        name = event.thread.name if event.thread else "<unknown>"
        _send(True, f"Exception in thread {name}", event.exc_value)


def _unraisable(event: sys.UnraisableHookArgs) -> None:
    sys.__unraisablehook__(event)
    if event.exc_value:
        title = event.err_msg or "Exception ignored in"
        title += "" if event.object is None else f": {event.object!r}"
        _send(False, title, event.exc_value.with_traceback(event.exc_traceback))


def _send(in_thread: bool, title: str, error: BaseException) -> None:
    rank = context.current
    if rank and rank.is_this_process() and not errors.is_stranded(error):
        rank.send(StrayError(in_thread, errors.printable(title), errors.describe(error)))
