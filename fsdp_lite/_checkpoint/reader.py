"""Reads parts of a checkpoint, verifying each."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from . import directory, values
from .pieces import Key, Shape, dotted, flat_index


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata, self.manifest, self.data = directory.read_index(path)
        self.keys: list[Key] = list(self._metadata.planner_data.values())

    def shape(self, key: Key) -> Shape | None:
        """None if the value is not a tensor."""
        entry = self._metadata.state_dict_metadata[dotted(key)]
        return tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None

    def dtype(self, key: Key) -> torch.dtype:
        return self._tensor_entry(key).properties.dtype

    def value(self, key: Key) -> Any:
        """The whole of a tensor or other value."""
        shape = self.shape(key)
        if shape is None:
            return self._item(key, None)
        return self.run(key, 0, math.prod(shape)).view(shape)

    def run(self, key: Key, start: int, count: int) -> torch.Tensor:
        """`count` elements of the flattened tensor, on the CPU. Reads only the chunks needed."""
        entry = self._tensor_entry(key)
        result = torch.empty(count, dtype=entry.properties.dtype, device="cpu")
        for chunk in entry.chunks:
            first = flat_index(entry.size, chunk.offsets)
            low, high = max(start, first), min(start + count, first + math.prod(chunk.sizes))
            if low < high:
                stored = self._item(key, chunk.offsets).reshape(-1)
                result[low - start : high - start] = stored[low - first : high - first]
        return result

    def mismatch(self, what: str, problems: Sequence[str], fix: str) -> ValueError:
        shown = [*problems[:8], *([f"and {len(problems) - 8} more"] if len(problems) > 8 else [])]
        lines = "".join(f"\n  {problem}" for problem in shown)
        return ValueError(
            f"The checkpoint in {self.path} does not match the {what}:{lines}\n"
            f"Nothing was loaded. {fix}"
        )

    def _tensor_entry(self, key: Key) -> TensorStorageMetadata:
        entry = self._metadata.state_dict_metadata[dotted(key)]
        assert isinstance(entry, TensorStorageMetadata)
        return entry

    def _item(self, key: Key, offsets: Sequence[int] | None) -> Any:
        place = self._metadata.storage_data[MetadataIndex(dotted(key), offsets)]
        name = Path(place.relative_path).name
        with open(self.data / name, "rb") as file:
            file.seek(place.offset)
            raw = file.read(place.length)
        if zlib.crc32(raw) != self.manifest.crc32.get(name, {}).get(str(place.offset)):
            reason = f"{dotted(key)} in {place.relative_path} fails its checksum"
            raise directory.damaged(self.path, reason)
        return values.decode(raw)
