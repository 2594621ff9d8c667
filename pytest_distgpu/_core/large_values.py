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
        self._mapped: mmap.mmap | None = None
        if create and (fd := create(b"distgpu-value", _MFD_CLOEXEC)) >= 0:
            self._file = open(fd, "wb")  # noqa: SIM115
            self.path = f"/proc/{os.getpid()}/fd/{fd}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="distgpu-")  # noqa: SIM115
            self.path = self._file.name

    def holds(self, offset: int, part: memoryview) -> bool:
        """Whether the file has these bytes there. Comparing takes a fraction of a write's time."""
        end = offset + len(part)
        if os.fstat(self._file.fileno()).st_size < end:
            return False
        if self._mapped is None or len(self._mapped) < end:
            # Kept, since to map the pages again would take longer than to compare them.
            self._mapped = mmap.mmap(self._file.fileno(), 0)
        held = memoryview(self._mapped)[offset:end]
        return not procfs.libc.memcmp(_address(held), _address(part), ctypes.c_size_t(len(part)))

    def close(self) -> None:
        self._mapped = None
        self._file.close()


def store(parts: Sequence[memoryview], where: ValueFile | str | None) -> list[bytes | Stored]:
    """Puts the large parts in a value file, if there is one, and copies the others.

    Given the file itself, and not its path, this leaves alone the parts that it already has.
    """
    path = where.path if isinstance(where, ValueFile) else where
    stored: list[bytes | Stored] = []
    end = 0
    for part in parts:
        if path is None or len(part) < LARGE:
            stored.append(bytes(part))
            continue
        if not (isinstance(where, ValueFile) and where.holds(end, part)):
            with open(path, "r+b") as file:
                _give_huge_pages(file.fileno(), end, end + len(part))
                file.seek(end)
                file.write(part)
        stored.append(Stored(path, end, len(part)))
        end += len(part)
    return stored


def _give_huge_pages(fd: int, start: int, end: int) -> None:
    """Makes a range that is about to be overwritten quicker to write and to read.

    By default Linux gives a file in memory huge pages only through MADV_COLLAPSE. That needs some
    data in each of them, and a mapping that is aligned with them.
    """
    huge = procfs.HUGE_PAGE
    start, end = start + -start % huge, end - end % huge
    if not procfs.LINUX or start >= end:
        return
    for offset in range(start, end, huge):
        os.pwrite(fd, b"\0", offset + huge - 1)
    with mmap.mmap(-1, end + huge) as room:
        free = _address(memoryview(room)).value or 0
    wish, size = ctypes.c_void_p(free + -free % huge), ctypes.c_size_t(end)
    procfs.libc.mmap.restype = ctypes.c_ssize_t
    mapped = procfs.libc.mmap(wish, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    if mapped != -1:
        procfs.advise(mapped + start, end - start, procfs.MADV_COLLAPSE)
        procfs.libc.munmap(ctypes.c_void_p(mapped), size)


def _address(buffer: memoryview) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))


def read(part: bytes | Stored, into: memoryview) -> None:
    """Fills `into` with a part that `store` returned."""
    if isinstance(part, bytes):
        into[:] = part
        return
    if procfs.LINUX:  # with huge pages, the copy takes a third of the time
        start = _address(into).value or 0
        procfs.advise(start - start % mmap.PAGESIZE, len(into), mmap.MADV_HUGEPAGE)
    with open(part.path, "rb") as file:
        file.seek(part.offset)
        if file.readinto(into) != part.size:
            raise EOFError(f"{part.path} has lost a part of the value")
