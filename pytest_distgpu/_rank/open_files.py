"""Writes out what open files still hold, as an interpreter does when it ends. Ranks skip that."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
import weakref
from itertools import chain, compress, starmap
from typing import Any

_ANY_FILE: Any = io.IOBase.__base__  # the C class, which is quick to test for
_PLAIN = (io.TextIOBase, io.BufferedWriter, io.BufferedRandom, io.FileIO)

# Opened before the test, and so shared. A template hides its objects from the collector.
_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


def before_fork() -> None:
    """Empties the buffers, or each fork would write their text again."""
    if _writes_to_a_named_file():  # the search takes a tenth of a second once torch is imported
        _inherited.update(_open_files())
    for file in list(_inherited):
        with contextlib.suppress(Exception):
            file.flush()


def flush(close_compressed: bool) -> None:
    """Flushes every open file, then raises the first OSError, such as that of a full disk."""
    own = [file for file in _open_files() if file not in _inherited]
    files = [*own, *filter(_writes_to_disk, _inherited)]
    # Outer layers first: text over gzip over a buffer. A compressor writes its end when closed.
    actions = [file.flush for file in files if isinstance(file, io.TextIOBase)]
    actions += [file.close for file in own if close_compressed and not isinstance(file, _PLAIN)]
    actions += [file.flush for file in files if not isinstance(file, io.TextIOBase)]
    errors = []
    for action in actions:
        try:
            action()
        except OSError as error:
            errors.append(error)
        except ValueError:
            pass  # closed with the layer above it
    if errors:
        raise errors[0]


def _writes_to_a_named_file() -> bool:
    """Whether any descriptor but stdout and stderr writes to a file that has a name."""
    import fcntl  # here, so that this module can be imported on Windows

    files = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and status.st_nlink and mode != os.O_RDONLY:
                files[fd] = status.st_dev, status.st_ino
    return bool(set(files.values()) - {files.get(1), files.get(2)})


def _open_files() -> list[Any]:
    # The collector's list holds tuples that other threads are still building, and to go on with
    # one that has a second reference is a SystemError. So these three lazy stages run within one
    # call of C code, during which no other thread does.
    everything: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    files = compress(everything, map(_ANY_FILE.__subclasscheck__, map(type, everything)))
    empty = starmap(everything.clear, [()])
    return list(filter(_writes_to_disk, list(chain(fill, files, empty))[1:-1]))


def _writes_to_disk(file: Any) -> bool:
    """Whether it writes to a regular file. Flushing a pipe or a socket could block."""
    try:
        hash(file)
        return bool(file.writable()) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except Exception:  # closed, in memory, or half made
        return False
