"""Lays out a template's memory so that its forks are cheap. No byte of that memory changes.

A fork shares its template's pages, and Linux copies each one that the fork writes to. Python's
reference counts make a rank write to thousands, and those page faults are most of a short test.
All calls here are advice: a system that lacks one refuses it, and ranks are only slower.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import pickle
import re
from collections import deque
from collections.abc import Callable, Iterator

from ..._core.procfs import HUGE_PAGE, LINUX, MADV_COLLAPSE, advise, libc

_POPULATE_WRITE = 23  # madvise(2) takes it since Linux 5.14, and process_madvise(2) since 6.13
_SYS_PIDFD_OPEN, _SYS_PROCESS_MADVISE = 434, 440  # glibc wraps them only since 2.36
_IOV_MAX = 1024

_MOST_COLLAPSED = 512  # pages; each stops being shared with the process that we were forked from
# The forks before which to collapse. It takes about 0.1 s, which a short run would not win back.
_COLLAPSE_AT = range(10, 30, 2)
_HEAP = re.compile(r"^(\w+)-(\w+) rw-p \S+ \S+ 0 +(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+)", re.M)

_SURVEYS = 4  # that must all have a page
_SURVEY_EVERY = 32  # forks
_LARGEST_SURVEYED = 1 << 30  # bytes; a larger region is reserved, or holds data
# The top byte of an entry of /proc/PID/pagemap: present, anonymous, and mapped by no one else.
_OWN_PAGE = re.compile(b"\x81")


class HugePages:
    """Backs the heap with huge pages, so that a fork copies, and an exit frees, few entries."""

    def __init__(self) -> None:
        self._forks = 0
        self._small: list[int] = []

    def before_fork(self) -> None:
        self._forks += 1
        if self._forks == _COLLAPSE_AT[0]:
            self._small = list(_heap())[:_MOST_COLLAPSED]
        if self._forks in _COLLAPSE_AT:
            # Linux gives EAGAIN while a fork of this process holds a page's lock.
            failed = (page for page in self._small if not advise(page, HUGE_PAGE, MADV_COLLAPSE))
            self._small = [page for page in failed if ctypes.get_errno() == errno.EAGAIN]


class WrittenPages:
    """Learns which pages all ranks write to, and has each new rank copy those in one call.

    That costs less than a fault for each, and is done while the rank still waits for its job. Now
    and then a rank copies none, and instead leaves a *survey* of those that it came to write to.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._surveys: deque[set[int]] = deque(maxlen=_SURVEYS)
        self._batches: list[ctypes.Array[ctypes.c_size_t]] = []  # of struct iovec

    def in_rank(self, token: int) -> Callable[[], None]:
        """Call this first in a new rank. It returns what the rank is to call after its job."""
        if self._is_surveyed(token):
            regions = list(_writable())
            return lambda: self._survey(token, regions)
        if self._batches:
            self._copy()
        return lambda: None

    def reaped(self, token: int) -> None:
        """Takes in the survey of a rank that has ended, if it left one."""
        if not self._is_surveyed(token):
            return
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            with open(self._file(token), "rb") as file:
                os.unlink(file.name)
                self._surveys.append(pickle.load(file))
            if len(self._surveys) == _SURVEYS:
                self._batches = _as_batches(set.intersection(*self._surveys))

    def _is_surveyed(self, token: int) -> bool:
        return LINUX and (len(self._surveys) < _SURVEYS or token % _SURVEY_EVERY == 0)

    def _file(self, token: int) -> str:
        return f"{self._directory}/pages-{token}"

    def _survey(self, token: int, regions: list[tuple[int, int]]) -> None:
        pages: set[int] = set()
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", 0) as pagemap:
            for first, end in regions:
                entries = os.pread(pagemap.fileno(), 8 * (end - first), 8 * first)
                pages.update(first + own.start() for own in _OWN_PAGE.finditer(entries[7::8]))
            with open(self._file(token), "wb") as file:
                pickle.dump(pages, file)

    def _copy(self) -> None:
        process = libc.syscall(_SYS_PIDFD_OPEN, os.getpid(), 0)
        for batch in self._batches:
            count = ctypes.c_size_t(len(batch) // 2)
            if libc.syscall(_SYS_PROCESS_MADVISE, process, batch, count, _POPULATE_WRITE, 0) < 0:
                for start, size in zip(batch[::2], batch[1::2], strict=True):
                    advise(start, size, _POPULATE_WRITE)
        libc.close(process)


def _as_batches(pages: set[int]) -> list[ctypes.Array[ctypes.c_size_t]]:
    """The runs of these page numbers, as arrays of addresses and sizes."""
    firsts = sorted(page for page in pages if page - 1 not in pages)
    ends = sorted(page + 1 for page in pages if page + 1 not in pages)
    words = [n * mmap.PAGESIZE for a, b in zip(firsts, ends, strict=True) for n in (a, b - a)]
    parts = [words[at : at + 2 * _IOV_MAX] for at in range(0, len(words), 2 * _IOV_MAX)]
    return [(ctypes.c_size_t * len(part))(*part) for part in parts]


def _read(name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/self/{name}", errors="replace") as file:
        return file.read()
    return ""


def _heap() -> Iterator[int]:
    """The addresses of the huge pages that this process's heap could consist of."""
    for start, end, resident in _HEAP.findall(_read("smaps")):
        first, last = -(-int(start, 16) // HUGE_PAGE), int(end, 16) // HUGE_PAGE
        # A region that is mostly untouched, such as a stack, would grow to its full size.
        if int(resident) * 1024 * 2 >= (last - first) * HUGE_PAGE:
            yield from range(first * HUGE_PAGE, last * HUGE_PAGE, HUGE_PAGE)


def _writable() -> Iterator[tuple[int, int]]:
    """The first and the end page number of each private region that can be written to."""
    for line in _read("maps").splitlines():
        addresses, permissions, _ = line.split(" ", 2)
        start, end = (int(address, 16) for address in addresses.split("-"))
        if permissions == "rw-p" and end - start <= _LARGEST_SURVEYED:
            yield start // mmap.PAGESIZE, end // mmap.PAGESIZE
