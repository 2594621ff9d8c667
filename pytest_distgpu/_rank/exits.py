"""How a rank ends: as an interpreter would, but with the test's own exit handlers alone."""

from __future__ import annotations

import atexit
import faulthandler
import logging
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from . import open_files

# Ignored by default, so harmless if a test resets it. Windows lacks it, and starts no ranks.
STACK_SIGNAL: int = getattr(signal, "SIGURG", 0)
leave = os._exit


def forget_inherited_handlers() -> None:
    """Drops inherited exit handlers, which would clean up after a process that still runs."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    # These register once, on import, for objects that a test may yet create.
    process: Any = multiprocessing.process
    process._children.clear()
    logging._handlerList.clear()  # type: ignore[attr-defined]
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def handler_count() -> int:
    return atexit._ncallbacks()


def leave_a_stack(path: str) -> None:
    """Has the stack written to `path` if a signal or `os._exit` ends this process."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    pid = os.getpid()
    faulthandler.enable(fd, all_threads=True)
    faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
    faulthandler.register(signal.SIGTERM, fd, all_threads=True, chain=True)

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(fd, all_threads=True)
        leave(status)

    def in_child() -> None:
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.disable()

    os._exit = _exit
    os.register_at_fork(after_in_child=in_child)


def run_handlers() -> None:
    """Joins threads, runs exit handlers and flushes files.

    Raises what the first failing handler raised; Python itself would only print it.
    """
    failures: list[BaseException] = []

    def note(unraisable: Any) -> Any:
        if "atexit" not in (unraisable.err_msg or ""):
            return others(unraisable)
        sys.__unraisablehook__(unraisable)
        failures.append(unraisable.exc_value.with_traceback(unraisable.exc_traceback))

    others: Callable[[Any], Any] = sys.unraisablehook
    sys.unraisablehook = note
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    open_files.flush(close_compressed=True)
    if failures:
        raise failures[0]
