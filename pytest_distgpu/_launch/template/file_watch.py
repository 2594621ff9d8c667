"""Notices what the user's modules do with files while they are imported."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..._core import environment

_READS = frozenset({"open", "os.listdir", "os.scandir"})
_CHANGES = frozenset({"os.chdir", "os.mkdir", "os.remove", "os.rename", "subprocess.Popen"})
_EVENTS = _READS | _CHANGES
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# These look at code, and not at the user's data.
_MACHINERY = frozenset({"importlib", "inspect", "linecache"})

_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


@contextlib.contextmanager
def watching(on_read: Callable[[str], None], on_other_use: Callable[[], None]) -> Iterator[None]:
    """`on_read` is given each absolute path that is read. No template can stand for other uses."""

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        target = arguments[0] if event in _READS else None
        if isinstance(target, int) or not _is_for_own_module():
            return
        path = os.fsdecode(target or "")
        if path == os.devnull:
            return
        if os.path.isabs(path) and not (event == "open" and arguments[2] & _WRITING):
            on_read(path)
        else:
            on_other_use()

    def getcwd() -> str:
        if listen in _listeners:  # a library may keep this function for later
            listen("os.getcwd", ())
        return plain()

    _add_hook()
    plain, os.getcwd = os.getcwd, getcwd
    _listeners.append(listen)
    try:
        yield
    finally:
        _listeners.remove(listen)
        os.getcwd = plain


@functools.cache
def _add_hook() -> None:
    """Once, since an audit hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _listeners and event in _EVENTS:
            _listeners[-1](event, arguments)

    sys.addaudithook(hook)


def _is_for_own_module() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY:
            return False
        if frame.f_code.co_name == "<module>":
            main = frame.f_globals.get("__name__") == "__main__"
            return not main and not environment.is_library(frame.f_code.co_filename)
    return False
