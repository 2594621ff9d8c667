"""The rules that keep a save atomic, and that say what it may delete.

A save writes a new data directory, then renames its index over the old one. That rename is the
commit: before it the old checkpoint is whole, and after it the new one is.

Before it writes anything, a save notes in a journal which data directory it writes and which whole
checkpoint it replaces. Only those two are ever deleted, by this save or, if it is killed, by the
next. So data that is damaged, has lost its index or was moved in from elsewhere stays.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import secrets
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from . import index
from .index import INDEX, MANIFEST, METADATA, Checkpoint, Manifest

JOURNAL = ".fsdp-lite.journal"

_DATA_FILE = re.compile(r"__\d+_\d+\.distcp|manifest\.json|fsdp-lite\.index|\.metadata(\.tmp)?")


@dataclass(frozen=True)
class _Journal:
    """The names of the data directories that one save deals with."""

    new: str
    old: str | None  # what the index named when the save began
    old_is_whole: bool


def find(path: Path, missing_ok: bool) -> Checkpoint | None:
    """The verified checkpoint. None, or FileNotFoundError, means that nothing was ever saved."""
    if not path.is_dir() and os.path.lexists(path):
        kind = "a file" if path.exists() else "a broken link"
        raise FileNotFoundError(
            f"There is no checkpoint in {path}: it is {kind}, and a checkpoint is a directory."
        )
    reason = "it does not exist"
    if path.is_dir():
        if file := index.index_file(path):
            return index.verified(file)
        journal = _read_journal(path)
        unfinished = journal.new if journal and journal.old is None else None
        orphans = [name for name in index.data_directories(path) if name != unfinished]
        if orphans := orphans or sorted(file.name for file in path.glob("*.distcp")):
            raise index.damaged(path, f"it has {orphans[0]}, but neither {INDEX} nor {METADATA}")
        reason = "the first save did not finish" if unfinished else f"it has no {INDEX}"
    if missing_ok:
        return None
    raise FileNotFoundError(
        f"There is no checkpoint in {path}: {reason}. For a first run, pass missing_ok=True."
    )


@contextlib.contextmanager
def saving(path: Path, ranks: list[int], job_size: int) -> Iterator[str]:
    """Yields the name of a new data directory, and afterwards removes it or what it replaced."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory. Use a new path.")
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        if index.is_foreign(path):
            raise FileExistsError(
                f"{path} has a {METADATA} that save_checkpoint did not write, and will not "
                "replace. Use a new path, or remove it yourself."
            )
        _settle(path)  # what a killed save left may be filling the disk
        name = f"fsdp-lite-{secrets.token_hex(8)}"
        old = _whole_checkpoint(path, name)
        if old is not None:
            _require_same_group(path, old.manifest, ranks, job_size)
        journal = _Journal(name, index.committed_name(path), old is not None)
        try:
            _write(path / JOURNAL, json.dumps(asdict(journal)).encode())
            _sync(path)
            (path / name).mkdir()
            yield name
        finally:
            _settle(path)


def commit(data: Path, manifest: Manifest) -> None:
    """Makes a data directory, in which DCP has written its metadata, the checkpoint."""
    raw = (data / METADATA).read_bytes()
    index.parse(raw)  # never replace one with what will not load
    _write(data / MANIFEST, json.dumps(asdict(manifest)).encode())
    _write(data / INDEX, raw)
    _sync(data)
    _sync(data.parent)
    os.replace(data / INDEX, data.parent / INDEX)
    _sync(data.parent)


def _whole_checkpoint(path: Path, new_name: str) -> Checkpoint | None:
    """The checkpoint to replace. Of one that cannot be read, keeps a copy of the index."""
    try:
        return find(path, missing_ok=True)
    except ValueError:
        kept = index.data_directories(path)
        if file := index.index_file(path):
            kept.append(f"before-{new_name}.index")
            _write(path / kept[-1], file.read_bytes())
        if kept:
            logging.getLogger("fsdp_lite").warning(
                "The checkpoint in %s cannot be read, so this save keeps what is left of it: %s. "
                "Remove that yourself if you do not need it.",
                path,
                ", ".join(kept),
            )
        return None


def _require_same_group(path: Path, old: Manifest, ranks: list[int], job_size: int) -> None:
    """Pipeline stages that are each wrapped over their own group would replace each other."""
    if old.job_size == job_size and set(old.ranks).isdisjoint(ranks):
        raise FileExistsError(
            f"The checkpoint in {path} was saved by ranks {old.ranks}, and this model is on ranks "
            f"{ranks}. Give each process group a path of its own."
        )


def _settle(path: Path) -> None:
    """Completes the save in the journal if it was committed, and otherwise undoes it."""
    journal = _read_journal(path)
    if journal is not None:
        committed = index.committed_name(path)
        if committed == journal.new:
            with contextlib.suppress(FileNotFoundError):  # a killed save got further
                os.replace(path / journal.new / METADATA, path / METADATA)
            _sync(path)
            if journal.old is not None and journal.old_is_whole:
                _remove(path, journal.old)
        elif committed == journal.old:
            _remove(path, journal.new)
        _sync(path)
    (path / JOURNAL).unlink(missing_ok=True)


def _read_journal(path: Path) -> _Journal | None:
    """None also if the journal is half written, since its save has then done nothing else."""
    try:
        return _Journal(**json.loads((path / JOURNAL).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _remove(path: Path, name: str) -> None:
    if name in index.data_directories(path):
        with contextlib.suppress(OSError):  # a stranger's file keeps the directory
            for file in (path / name).iterdir():
                if _DATA_FILE.fullmatch(file.name):
                    file.unlink()
            (path / name).rmdir()


def _write(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(directory: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Two jobs that saved here at once would each undo the other's save."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(
                    f"Another job is saving to {path}. Give each job a path of its own."
                ) from None
            except OSError:
                pass  # some network file systems have no locks
            else:
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
