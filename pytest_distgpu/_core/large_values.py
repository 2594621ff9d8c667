"""Carries the large parts of a pickle in a file, so that no process holds them twice.

A pickle that uses such a *value file* is small, and `pickle.loads` reads it like any other, in any
process of this machine, for as long as the file is open in the process that made it.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import procfs, torch_private

LARGE = 256 << 10  # bytes
# glibc gives a large block a mapping of its own, and torch's alignment puts the data this far in.
_DATA_OFFSET = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_MMAP_THRESHOLD = 32 << 20  # where glibc's own adjustment ends
_IS_MMAPPED = 2  # a flag in the size that glibc keeps before each block
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1

Span = tuple[int, int]  # an offset and a size


@dataclass(frozen=True)
class Destination:
    """A value file, as other processes know it."""

    path: str
    mapped: bool  # readers map it copy-on-write. Else they copy, and so do not keep it in being.


class ValueFile:
    """Owns a value file. On Linux it lies in memory, and no crash can leave it behind."""

    def __init__(self, mapped: bool) -> None:
        # conda's Pythons have no os.memfd_create, and glibc has it only since 2.27.
        create = getattr(procfs.libc, "memfd_create", None) if procfs.LINUX else None
        if create and (fd := create(b"distgpu-value", _MFD_CLOEXEC)) >= 0:
            self._file: Any = open(fd, "wb")  # noqa: SIM115
            path = f"/proc/{os.getpid()}/fd/{fd}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="distgpu-")  # noqa: SIM115
            path = self._file.name
        self.destination = Destination(path, mapped)

    @property
    def is_used(self) -> bool:
        return os.fstat(self._file.fileno()).st_size > 0

    def close(self) -> None:
        self._file.close()


class Writer:
    """Moves the large parts of one pickle to a value file."""

    def __init__(self, destination: Destination) -> None:
        self._to = destination
        self._end = 0
        self._buffers: list[Span] = []
        self._storages: dict[int, tuple[object, _Call]] = {}

    def in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`, which sees NumPy's arrays."""
        if buffer.raw().nbytes < LARGE:
            return True
        self._buffers.append(self._write(buffer.raw()))
        return False

    def reduce_storage(self, value: object) -> tuple[Any, ...] | None:
        """How to pickle `value`, if it is a large storage of torch's on the CPU."""
        storage, dtype = torch_private.untyped_storage(value)
        if storage is None or storage.device.type != "cpu" or storage.nbytes() < LARGE:
            return None
        if id(storage) not in self._storages:  # its views stay views of one storage
            span = self._write(_memory(storage))
            self._storages[id(storage)] = storage, _Call(_read_storage, self._to, span)
        return torch_private.typed_storage, (self._storages[id(storage)][1], dtype)

    def finish(self, stream: memoryview) -> bytes:
        """The pickle to send, given what the pickler wrote."""
        kept = bytes(stream) if stream.nbytes < LARGE else self._write(stream)
        if isinstance(kept, bytes) and not self._buffers:
            return kept
        return pickle.dumps(_Call(_load, self._to, kept, self._buffers))

    def _write(self, data: memoryview) -> Span:
        offset = -(-self._end // mmap.PAGESIZE) * mmap.PAGESIZE + _DATA_OFFSET
        with open(self._to.path, "r+b") as file:
            file.seek(offset)
            self._end = offset + file.write(data)
        return offset, data.nbytes


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _load(source: Destination, stream: bytes | Span, buffers: list[Span]) -> object:
    with open(source.path, "rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    parts = [
        whole[offset : offset + size] if source.mapped else _copy(source, offset, bytearray(size))
        for offset, size in buffers
    ]
    data = stream if isinstance(stream, bytes) else whole[stream[0] : sum(stream)]
    return pickle.loads(data, buffers=parts)


def _read_storage(source: Destination, span: Span) -> object:
    """An ordinary storage, whose pages are the file's until they are written to.

    torch's own mapped storages cannot be resized, which FSDP and `out=` do.
    """
    import torch

    offset, size = span
    with _own_mappings() if source.mapped else contextlib.nullcontext():
        storage = torch.UntypedStorage(size)
    copied = size
    if source.mapped and _has_own_mapping(storage.data_ptr(), size):
        copied = mmap.PAGESIZE - _DATA_OFFSET  # the first page holds glibc's header too
        _map_over(storage.data_ptr() + copied, source, offset + copied, size - copied)
    _copy(source, offset, _memory(storage)[:copied])
    return storage


def _memory(storage: Any) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _copy(source: Destination, offset: int, into: Any) -> Any:
    with open(source.path, "rb") as file:
        file.seek(offset)
        if file.readinto(into) != len(into):
            raise EOFError(f"{source.path} has lost a part of the value")
    return into


@contextlib.contextmanager
def _own_mappings() -> Iterator[None]:
    """Has glibc give each large block a mapping of its own, which freeing the block removes."""
    set_option = getattr(procfs.libc, "mallopt", lambda option, value: 0)
    set_option(_M_MMAP_THRESHOLD, LARGE)
    try:
        yield
    finally:
        set_option(_M_MMAP_THRESHOLD, _MOST_MMAP_THRESHOLD)
        set_option(_M_TRIM_THRESHOLD, 2 * _MOST_MMAP_THRESHOLD)


def _has_own_mapping(address: int, size: int) -> bool:
    """Another allocator would use the pages again, and might take them for zeroed."""
    if not procfs.LINUX or address % mmap.PAGESIZE != _DATA_OFFSET:
        return False
    word = ctypes.c_size_t.from_address(address - ctypes.sizeof(ctypes.c_size_t)).value
    return bool(word & _IS_MMAPPED) and 0 < word - size < 2 * mmap.PAGESIZE


def _map_over(address: int, source: Destination, offset: int, size: int) -> None:
    types = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    )
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, *types, use_errno=True)(("mmap", procfs.libc))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    with open(source.path, "rb") as file:
        if call(address, size, access, flags, file.fileno(), offset) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
