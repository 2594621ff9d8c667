"""Finds the checkpoint in a directory, and verifies its index and manifest.

The index is DCP's metadata: every key, with its shape and the place of its bytes. DCP wants it in
`.metadata`, which `mv old/* new/` leaves behind, so the copy that counts has a visible name.
Version 1 has only the hidden one.
"""

from __future__ import annotations

import contextlib
import enum
import io
import json
import pickle
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

FORMAT_VERSION = 2
INDEX = "fsdp-lite.index"
METADATA = ".metadata"
MANIFEST = "manifest.json"
DATA_DIRECTORY = re.compile(r"fsdp-lite-[0-9a-f]{16}")


@dataclass(frozen=True)
class Manifest:
    """What DCP does not record. The fields with defaults came with version 2."""

    format_version: int
    optimizer: str | None  # its class's name
    metadata_crc32: int
    sizes: dict[str, int]  # in bytes, by file
    crc32: dict[str, dict[str, int]]  # by file, then by the offset of a stored item
    ranks: list[int] = field(default_factory=list)  # that saved it, by their global numbers
    job_size: int = 0  # the size of their default group


@dataclass(frozen=True)
class Checkpoint:
    metadata: Metadata
    manifest: Manifest
    data: Path  # the data directory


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
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _enum_member(kind: object, name: str) -> enum.Enum:
    """Python 3.11.2 pickles a member as a call of getattr (`Enum.__reduce_ex__` in enum.py)."""
    if isinstance(kind, enum.EnumMeta) and name in kind.__members__:
        return kind[name]
    raise pickle.UnpicklingError(f"it refers to the attribute {name}")


def parse(raw: bytes) -> tuple[Metadata, str | None]:
    """The metadata, and the name of its data directory if `save_checkpoint` wrote it."""
    metadata = _MetadataUnpickler(io.BytesIO(raw)).load()
    if not isinstance(metadata, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(metadata).__name__}")
    name = str(getattr(metadata.storage_meta, "save_id", None))
    return metadata, name if DATA_DIRECTORY.fullmatch(name) else None


def index_file(path: Path) -> Path | None:
    return next((path / name for name in (INDEX, METADATA) if (path / name).exists()), None)


def committed_name(path: Path) -> str | None:
    """The data directory that the index names, or None if no index can be parsed."""
    file = index_file(path)
    if file is None:
        return None
    raw = file.read_bytes()
    with contextlib.suppress(Exception):  # unpickling can raise anything
        return parse(raw)[1]
    return None


def data_directories(path: Path) -> list[str]:
    return sorted(
        child.name
        for child in path.iterdir()
        if DATA_DIRECTORY.fullmatch(child.name) and child.is_dir() and not child.is_symlink()
    )


def is_foreign(path: Path) -> bool:
    """Whether something other than `save_checkpoint` wrote the `.metadata` in `path`."""
    if not (path / METADATA).exists():
        return False
    raw = (path / METADATA).read_bytes()
    try:
        return parse(raw)[1] is None
    except Exception:
        return not data_directories(path)  # with them, it is a damaged one of ours


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint in {path} is damaged: {reason}. Nothing was loaded. "
        "Copy the whole directory again, with its hidden files, or use another checkpoint."
    )


def verified(file: Path) -> Checkpoint:
    """The checkpoint that an index describes. Raises ValueError unless its files are complete."""
    path, raw = file.parent, file.read_bytes()
    try:
        metadata, name = parse(raw)
    except Exception as error:
        raise damaged(path, f"{file.name} cannot be read ({error})") from error
    if name is None or is_foreign(path):
        raise ValueError(
            f"The checkpoint in {path} was not written by save_checkpoint. "
            "Read it with torch.distributed.checkpoint.load."
        )
    if not (path / name).is_dir():
        raise damaged(path, f"{file.name} is there, but its data directory {name} is not")
    manifest = _read_manifest(path / name)
    if zlib.crc32(raw) != manifest.metadata_crc32:
        raise damaged(path, f"{file.name} fails its checksum")
    for part, size in manifest.sizes.items():
        if not (path / name / part).is_file():
            raise damaged(path, f"{name}/{part} is missing")
        if (found := (path / name / part).stat().st_size) != size:
            state = "truncated" if found < size else "too long"
            raise damaged(path, f"{name}/{part} is {state} ({found} bytes, not {size})")
    return Checkpoint(metadata, manifest, path / name)


def _read_manifest(data: Path) -> Manifest:
    try:
        fields = json.loads((data / MANIFEST).read_bytes())
        version = fields["format_version"]
        if version <= FORMAT_VERSION:
            return Manifest(**fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise damaged(data.parent, f"{data.name}/{MANIFEST} is missing or unreadable") from error
    raise ValueError(
        f"The checkpoint in {data.parent} has format version {version}, and this release reads "
        f"up to version {FORMAT_VERSION}. Upgrade pytest-distgpu."
    )
