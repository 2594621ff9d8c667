"""The files of a checkpoint, and the rules that keep a save atomic.

Each save writes a new data directory, then renames its `.metadata` over the old one. That rename
is the commit: before it the old checkpoint is whole, and after it the new one is.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import re
import secrets
import sys
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

FORMAT_VERSION = 1
METADATA = ".metadata"
MANIFEST = "manifest.json"

_DATA_DIRECTORY = re.compile(r"fsdp-lite-[0-9a-f]{16}")
_DATA_FILE = re.compile(r"__\d+_\d+\.distcp|manifest\.json|\.metadata(\.tmp)?")


@dataclass(frozen=True)
class Manifest:
    """What DCP does not record."""

    format_version: int
    optimizer: str | None  # its class's name
    metadata_crc32: int
    sizes: dict[str, int]  # in bytes, by file
    crc32: dict[str, dict[str, int]]  # by file, then by the offset of a stored item


class _MetadataUnpickler(pickle.Unpickler):
    """Builds DCP's records and nothing else, so that reading a checkpoint runs no code of its."""

    _ALLOWED = frozenset(
        {
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    "BytesStorageMetadata",
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if f"{module}.{name}" in self._ALLOWED:
            return super().find_class(module, name)
        if module.startswith("pathlib"):  # torch's own writer records where it saved
            return lambda *parts: None
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _parse(raw: bytes) -> tuple[Metadata, str | None]:
    """The metadata, and the name of its data directory if `save_checkpoint` wrote it."""
    metadata = _MetadataUnpickler(io.BytesIO(raw)).load()
    if not isinstance(metadata, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(metadata).__name__}")
    name = str(getattr(metadata.storage_meta, "save_id", None))
    return metadata, name if _DATA_DIRECTORY.fullmatch(name) else None


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint in {path} is damaged: {reason}. Nothing was loaded. "
        "Copy the whole directory again, or use another checkpoint."
    )


def read_index(path: Path) -> tuple[Metadata, Manifest, Path]:
    """The verified metadata and manifest, and the data directory, whose files are complete."""
    if not (path / METADATA).is_file():
        raise FileNotFoundError(f"There is no checkpoint in {path}: {_why_absent(path)}.")
    raw = (path / METADATA).read_bytes()
    try:
        metadata, name = _parse(raw)
    except Exception as error:
        raise damaged(path, f"{METADATA} cannot be read ({error})") from error
    if name is None:
        raise ValueError(
            f"The checkpoint in {path} was not written by save_checkpoint. "
            "Read it with torch.distributed.checkpoint.load."
        )
    try:
        fields = json.loads((path / name / MANIFEST).read_bytes())
        version = fields["format_version"]
        manifest = Manifest(**fields) if version == FORMAT_VERSION else None
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{name}/{MANIFEST} is missing or unreadable") from error
    if manifest is None:
        raise ValueError(
            f"The checkpoint in {path} has format version {version}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade pytest-distgpu."
        )
    if zlib.crc32(raw) != manifest.metadata_crc32:
        raise damaged(path, f"{METADATA} fails its checksum")
    for file, size in manifest.sizes.items():
        if not (path / name / file).is_file():
            raise damaged(path, f"{name}/{file} is missing")
        if (found := (path / name / file).stat().st_size) != size:
            state = "truncated" if found < size else "too long"
            raise damaged(path, f"{name}/{file} is {state} ({found} bytes, not {size})")
    return metadata, manifest, path / name


def _why_absent(path: Path) -> str:
    if not path.exists():
        return "it does not exist"
    if not path.is_dir():
        return "it is a file, and a checkpoint is a directory"
    if _data_directories(path):
        return f"the first save did not finish, or a copy left out the hidden file {METADATA}"
    return f"it has no {METADATA}"


def _data_directories(path: Path) -> list[Path]:
    return [
        child
        for child in path.iterdir()
        if _DATA_DIRECTORY.fullmatch(child.name) and child.is_dir() and not child.is_symlink()
    ]


@contextlib.contextmanager
def saving(path: Path) -> Iterator[str]:
    """Yields the name of a new data directory. Afterwards only the committed one remains."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory. Use a new path.")
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        if _is_foreign(path):
            raise FileExistsError(
                f"{path} has a {METADATA} that save_checkpoint did not write, and will not "
                "replace. Use a new path, or remove it yourself."
            )
        _sweep(path)  # what a killed save left may be filling the disk
        name = f"fsdp-lite-{secrets.token_hex(8)}"
        (path / name).mkdir()
        try:
            yield name
        finally:
            _sweep(path)


def commit(path: Path, name: str, manifest: Manifest) -> None:
    _parse((path / name / METADATA).read_bytes())  # never replace one with what will not load
    with open(path / name / MANIFEST, "w", encoding="ascii") as file:
        json.dump(asdict(manifest), file)
        file.flush()
        os.fsync(file.fileno())
    _sync(path / name)
    _sync(path)
    os.replace(path / name / METADATA, path / METADATA)
    _sync(path)


def _is_foreign(path: Path) -> bool:
    if not (path / METADATA).exists():
        return False
    try:
        return _parse((path / METADATA).read_bytes())[1] is None
    except Exception:
        return not _data_directories(path)  # with them, it is a damaged one of ours


def _sweep(path: Path) -> None:
    """Removes what other saves wrote. It asks the disk which one counts, so is safe at any time."""
    live = None
    try:
        if (path / METADATA).exists():
            live = _parse((path / METADATA).read_bytes())[1]
    except Exception:
        return
    for directory in _data_directories(path):
        if directory.name != live:
            with contextlib.suppress(OSError):  # a stranger's file keeps the directory
                for file in directory.iterdir():
                    if _DATA_FILE.fullmatch(file.name):
                        file.unlink()
                directory.rmdir()


def _sync(directory: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Two jobs that saved here at once would sweep away each other's data."""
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
