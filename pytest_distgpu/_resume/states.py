"""What a directory holds at one moment: reading it, changing it, and putting it back on disk."""

from __future__ import annotations

import dataclasses
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

# Contents are kept in blocks that all states share, so a growing file is in memory only once.
_BLOCK = 64 * 1024


@dataclass(frozen=True)
class PathEntry:
    """A file, folder or symbolic link. Two are equal if they have one name, kind and content."""

    path: str  # relative to the root
    kind: int  # stat.S_IFREG, S_IFDIR or S_IFLNK
    blocks: tuple[bytes, ...]  # of a file's content or a link's target
    inode: int = field(compare=False)
    mode: int = field(compare=False)
    modified: int = field(compare=False)  # in nanoseconds; jobs pick their newest checkpoint by it

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def content(self) -> bytes:
        return b"".join(self.blocks)


State = tuple[PathEntry, ...]  # sorted by name, with each folder before what it holds


class Scanner:
    """Reads states from the directory `root`."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._blocks: dict[bytes, bytes] = {}

    def scan(self) -> State:
        """Reads every file whole, since a write through a memory map shows in no other way."""
        return tuple(self._entries(""))

    def _entries(self, folder: str) -> Iterator[PathEntry]:
        for name in sorted(os.listdir(os.path.join(self._root, folder))):
            path = os.path.join(folder, name)
            full = os.path.join(self._root, path)
            status = os.lstat(full)
            kind = stat.S_IFMT(status.st_mode)
            if kind == stat.S_IFREG:
                blocks = self._read(full)
            elif kind == stat.S_IFLNK:
                blocks = (os.fsencode(os.readlink(full)),)
            elif kind == stat.S_IFDIR:
                blocks = ()
            else:
                continue  # a pipe or a socket stores nothing
            mode = stat.S_IMODE(status.st_mode)
            yield PathEntry(path, kind, blocks, status.st_ino, mode, status.st_mtime_ns)
            if kind == stat.S_IFDIR:
                yield from self._entries(path)

    def _read(self, path: str) -> tuple[bytes, ...]:
        blocks = []
        with open(path, "rb", buffering=0) as file:
            while block := file.read(_BLOCK):
                blocks.append(self._blocks.setdefault(block, block))
        return tuple(blocks)


def restore(state: State, root: str) -> None:
    """Makes `root` hold the state and nothing else."""
    remove(root)
    os.mkdir(root)
    by_inode: dict[int, str] = {}
    for entry in state:
        path = os.path.join(root, entry.path)
        if entry.kind == stat.S_IFDIR:
            os.mkdir(path)
        elif entry.kind == stat.S_IFLNK:
            os.symlink(entry.content, path)
        elif entry.inode in by_inode:
            os.link(by_inode[entry.inode], path)
        else:
            by_inode[entry.inode] = path
            with open(path, "wb") as file:
                file.writelines(entry.blocks)
    for entry in state:
        path = os.path.join(root, entry.path)
        os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)
        if entry.kind != stat.S_IFLNK:
            os.chmod(path, entry.mode)


def remove(root: str) -> None:
    """Deletes a tree if it exists, also where the job has made its folders read-only."""
    if os.path.exists(root):
        for folder, _, _ in os.walk(root):
            os.chmod(folder, 0o700)
        shutil.rmtree(root)


def half_written(before: State, after: State, path: str) -> State | None:
    """Returns the state in the middle of the write to `path` that led from `before` to `after`.

    The first half of the bytes that differ are new, and the rest are old or not yet there.
    Returns None if the write changed too little to be cut.
    """
    old = next((entry for entry in before if entry.path == path), None)
    new = next((entry for entry in after if entry.path == path), None)
    if old is None or new is None:
        return None
    was, now = old.content, new.content
    start = _common_length(was, now)
    end = len(now)
    if len(was) == len(now):
        end -= _common_length(was[::-1], now[::-1])
    if end - start < 2:
        return None
    cut = (start + end) // 2
    whole_blocks = cut // _BLOCK
    rest = now[whole_blocks * _BLOCK : cut] + was[cut : (whole_blocks + 1) * _BLOCK]
    blocks = new.blocks[:whole_blocks]
    if rest:
        blocks += (rest, *old.blocks[whole_blocks + 1 :])
    return tuple(
        dataclasses.replace(entry, blocks=blocks) if entry.inode == new.inode else entry
        for entry in after
    )


def _common_length(first: bytes, second: bytes) -> int:
    """Returns how many bytes the two begin with alike. It bisects, as files can be large."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
