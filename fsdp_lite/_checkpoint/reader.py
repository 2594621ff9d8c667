"""Reads this rank's parts of a checkpoint, verifying each."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from .._training.fsdp_tensor import FSDPTensor, Run
from . import index, values
from .pieces import Key, Shape, Sharers, dotted, flat_index, split_rank
from .ranks import Ranks


class Reader:
    """Takes the keys that the ranks saved, and finds this rank's value of each.

    At the size that saved the checkpoint, that is the value that this rank held. Otherwise, and
    for a key that it did not hold, it is the one that is stored for all ranks, if there is one.
    """

    def __init__(self, checkpoint: index.Checkpoint, ranks: Ranks) -> None:
        self.path = checkpoint.data.parent
        self.data = checkpoint.data
        self.manifest = checkpoint.manifest
        self.same_size = len(self.manifest.ranks) == ranks.size
        self._metadata = checkpoint.metadata
        self._ranks = ranks
        self._stored: dict[Key, dict[int | None, Key]] = {}  # by rank; None stands for all
        for stored in self._metadata.planner_data.values():
            key, rank = split_rank(stored)
            self._stored.setdefault(key, {})[rank] = stored
        self.all_keys = list(self._stored)
        # Without those that are known to be other ranks' alone.
        self.keys = [
            key
            for key, holders in self._stored.items()
            if not self.same_size or ranks.rank in holders or holders.keys() == {None}
        ]

    def has(self, key: Key) -> bool:
        return self._find(key, self._ranks.rank) is not None

    def differs(self, key: Key) -> bool:
        """Whether the ranks saved several values, of which none can stand for the others."""
        return key in self._stored and None not in self._stored[key]

    def require_portable(self, what: str, keys: Iterable[Key], otherwise: str) -> None:
        """Refuses keys that differ by rank, unless each rank can have its own value back."""
        if self.same_size:
            return
        if problems := [f"{dotted(key)} differs by rank" for key in keys if self.differs(key)]:
            fix = f"Load it on {len(self.manifest.ranks)} ranks, as it was saved, and not on "
            raise self.mismatch(what, problems, f"{fix}{self._ranks.size}. {otherwise}")

    def require_one_tensor(self, what: str, key: Key, sharers: Sharers) -> None:
        """Refuses to make one sharded tensor out of parts of several that were saved."""
        if not self.same_size or self._stored[key].keys() == {None}:
            return
        found = [self._find(key, self._ranks.members.index(member)) for member in sharers]
        places = [name and self._places(name) for name in found]
        if any(place != places[0] for place in places):
            problem = f"{dotted(key)} differs among ranks {list(sharers)}, which now shard it"
            raise self.mismatch(what, [problem], "Wrap the model as it was saved.")

    def shape(self, key: Key) -> Shape | None:
        """None if the value is not a tensor."""
        entry = self._metadata.state_dict_metadata[self._name(key)]
        return tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None

    def dtype(self, key: Key) -> torch.dtype:
        return self._tensor_entry(key).properties.dtype

    def value(self, key: Key, *, keep_on_gpu: bool = False) -> Any:
        """The whole of a tensor or other value."""
        shape = self.shape(key)
        if shape is None:
            return values.decode(self._record(key, None), keep_on_gpu=keep_on_gpu)
        return self.run(key, 0, math.prod(shape)).view(shape)

    def part(self, key: Key, parameter: torch.Tensor) -> torch.Tensor:
        """The elements of the flattened tensor that this rank holds of that parameter."""
        if not isinstance(parameter, FSDPTensor):
            return self.run(key, 0, parameter.numel())
        span = parameter._run.cut.edges.span
        return self.run(key, span.start, span.stop - span.start)

    def like(self, key: Key, parameter: torch.Tensor) -> torch.Tensor:
        """A tensor that has the parameter's shape, laid out and sharded like it, on the CPU."""
        flat = self.part(key, parameter)
        if isinstance(parameter, FSDPTensor):
            return FSDPTensor.of(Run(flat, parameter._run.cut), parameter.shape)
        # With the parameter's strides, which fused optimizers take for granted.
        value = torch.empty_like(parameter, dtype=flat.dtype, device="cpu")
        return value.copy_(flat.view(value.shape))

    def run(self, key: Key, start: int, count: int) -> torch.Tensor:
        """`count` elements of the flattened tensor, on the CPU. Reads only the chunks needed."""
        entry = self._tensor_entry(key)
        result = torch.empty(count, dtype=entry.properties.dtype, device="cpu")
        for chunk in entry.chunks:
            first = flat_index(entry.size, chunk.offsets)
            low, high = max(start, first), min(start + count, first + math.prod(chunk.sizes))
            if low < high:
                stored = values.decode(self._record(key, chunk.offsets)).reshape(-1)
                result[low - start : high - start] = stored[low - first : high - first]
        return result

    def mismatch(self, what: str, problems: Sequence[str], fix: str) -> ValueError:
        shown = [*problems[:8], *([f"and {len(problems) - 8} more"] if len(problems) > 8 else [])]
        lines = "".join(f"\n  {problem}" for problem in shown)
        return ValueError(
            f"The checkpoint in {self.path} does not match the {what}:{lines}\n"
            f"Nothing was loaded. {fix}"
        )

    def _find(self, key: Key, rank: int) -> str | None:
        """The name under which DCP has that rank's value."""
        holders = self._stored.get(key, {})
        stored = holders.get(rank if self.same_size else None) or holders.get(None)
        return None if stored is None else dotted(stored)

    def _name(self, key: Key) -> str:
        name = self._find(key, self._ranks.rank)
        assert name is not None, f"{dotted(key)} was not checked before it was read"
        return name

    def _places(self, name: str) -> list[object]:
        """Where a value's bytes are. Equal values are stored once."""
        chunks = getattr(self._metadata.state_dict_metadata[name], "chunks", None)
        offsets = [None] if chunks is None else [chunk.offsets for chunk in chunks]
        return [self._metadata.storage_data[MetadataIndex(name, each)] for each in offsets]

    def _tensor_entry(self, key: Key) -> TensorStorageMetadata:
        entry = self._metadata.state_dict_metadata[self._name(key)]
        assert isinstance(entry, TensorStorageMetadata)
        return entry

    def _record(self, key: Key, offsets: Sequence[int] | None) -> bytes:
        place = self._metadata.storage_data[MetadataIndex(self._name(key), offsets)]
        name = Path(place.relative_path).name
        with open(self.data / name, "rb") as file:
            file.seek(place.offset)
            raw = file.read(place.length)
        if zlib.crc32(raw) != self.manifest.crc32.get(name, {}).get(str(place.offset)):
            reason = f"{dotted(key)} in {place.relative_path} fails its checksum"
            raise index.damaged(self.path, reason)
        return raw
