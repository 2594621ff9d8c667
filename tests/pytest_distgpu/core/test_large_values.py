"""The file that carries large values, on systems that lack a way to make one in memory."""

import contextlib
import os
import pickle
import types

import pytest

from pytest_distgpu._core import large_values, pickling


def carried(data):
    """Sends `data` through a value file. Gives what arrives, and the file's real name."""
    with contextlib.closing(large_values.ValueFile()) as file:
        sent = pickling.dumps(data, "it", "", large=file.path)
        assert len(sent) < large_values.LARGE
        return pickle.loads(sent), os.path.realpath(file.path)


def test_a_python_without_memfd_create_still_keeps_it_in_memory(monkeypatch):
    monkeypatch.delattr(large_values.os, "memfd_create", raising=False)  # as conda builds it
    data = bytes(range(256)) * 2048
    arrived, name = carried(data)
    assert arrived == data
    assert name.startswith("/memfd:")


@pytest.mark.parametrize("libc", [{}, {"memfd_create": lambda *_: -1}], ids=["absent", "refused"])
def test_a_system_without_memfd_create_uses_a_temporary_file(monkeypatch, libc):
    monkeypatch.setattr(
        large_values.procfs, "libc", types.SimpleNamespace(**libc, madvise=lambda *_: -1)
    )
    data = bytes(range(256)) * 2048
    arrived, name = carried(data)
    assert arrived == data
    assert not name.startswith("/memfd:")
    assert not os.path.exists(name)


def test_a_file_that_is_used_again_is_never_stale():
    size = large_values.LARGE + 1
    with contextlib.closing(large_values.ValueFile()) as file:
        for texts in ([b"a"], [b"a"], [b"b"], [b"b", b"c"], [b"b", b"c"], [b"b", b"d"], [b"d"]):
            parts = [bytearray(size - 1) + text for text in texts]
            stored = large_values.store(list(map(memoryview, parts)), file)
            for part, place in zip(parts, stored, strict=True):
                large_values.read(place, memoryview(arrived := bytearray(size)))
                assert arrived == part


def test_huge_pages_spoil_no_neighbour():
    sizes = [(5 << 20) + 3, large_values.LARGE, (4 << 20) + 1]
    parts = [bytearray(os.urandom(size)) for size in sizes]
    with contextlib.closing(large_values.ValueFile()) as file:
        for changed in (0, 2, 0):
            parts[changed].reverse()
            stored = large_values.store(list(map(memoryview, parts)), file)
            for part, place in zip(parts, stored, strict=True):
                large_values.read(place, memoryview(arrived := bytearray(len(part))))
                assert arrived == part
