"""Carries the large parts of a pickle in a file, since a socket would copy them several times.

Any process of this machine can read such a *value file* while it is open in the one that made it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from . import procfs

LARGE = 256 << 10  # bytes
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Stored:
    """Bytes that lie in a value file."""

    path: str
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size


class ValueFile:
    """Owns a value file. On Linux it lies in memory, and no crash can leave it behind."""

    def __init__(self) -> None:
        # conda's Pythons have no os.memfd_create, and glibc has it only since 2.27.
        create = getattr(procfs.libc, "memfd_create", None) if procfs.LINUX else None
        self._file: IO[bytes]
        if create and (fd := create(b"distgpu-value", _MFD_CLOEXEC)) >= 0:
            self._file = open(fd, "wb")  # noqa: SIM115
            self.path = f"/proc/{os.getpid()}/fd/{fd}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="distgpu-")  # noqa: SIM115
            self.path = self._file.name

    def close(self) -> None:
        self._file.close()


def store(parts: Sequence[memoryview], path: str | None) -> list[bytes | Stored]:
    """Puts the large parts in the value file at `path`, if there is one, and copies the others."""
    stored: list[bytes | Stored] = []
    end = 0
    for part in parts:
        if path is None or len(part) < LARGE:
            stored.append(bytes(part))
            continue
        with open(path, "r+b") as file:
            # Comparing takes half as long as writing, and most tests get what the last one got.
            if not _holds(file.fileno(), end, part):
                file.seek(end)
                file.write(part)
        stored.append(Stored(path, end, len(part)))
        end += len(part) + -len(part) % mmap.ALLOCATIONGRANULARITY
    return stored


def _holds(fd: int, offset: int, part: memoryview) -> bool:
    if os.fstat(fd).st_size < offset + len(part):
        return False
    with mmap.mmap(fd, len(part), offset=offset) as held:
        return not procfs.libc.memcmp(_address(held), _address(part), ctypes.c_size_t(len(part)))


def _address(buffer: memoryview | mmap.mmap) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))


def read(part: bytes | Stored, into: memoryview) -> None:
    """Fills `into` with a part that `store` returned."""
    if isinstance(part, bytes):
        into[:] = part
        return
    if procfs.LINUX:  # with huge pages, the copy takes a third of the time
        start = _address(into).value or 0
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        procfs.libc.madvise(first_page, ctypes.c_size_t(len(into)), mmap.MADV_HUGEPAGE)
    with open(part.path, "rb") as file:
        file.seek(part.offset)
        if file.readinto(into) != part.size:
            raise EOFError(f"{part.path} has lost a part of the value")
