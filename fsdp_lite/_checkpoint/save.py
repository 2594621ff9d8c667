"""Saving: the ranks agree on who writes what, write it, and rank 0 commits."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.optim import Optimizer

from . import directory, optimizer_state, values
from .model_state import ModelState
from .pieces import Key, Piece, Shape, chunks, dotted, flat_index
from .ranks import Ranks

Run = tuple[int, int]  # start and stop, in the flattened tensor


@dataclass(frozen=True)
class _Offer:
    """What one rank holds of a key."""

    shape: Shape | None  # None for a value that is not a tensor
    dtype: torch.dtype | None = None
    run: Run = (0, 0)


@dataclass(frozen=True)
class _Inventory:
    offers: dict[Key, _Offer]
    aliases: dict[Key, Key]  # from a tied parameter's other names to its first
    common: dict[Key, str]  # the text of each value that the ranks must not disagree on
    outline: dict[str, str]  # what makes this the same model and optimizer as the other ranks'


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        # torch would record the absolute path, which is wrong after a move, and private.
        return StorageMeta(save_id=Path(self.path).name)


class _Planner(DefaultSavePlanner):
    def __init__(self, contents: Mapping[Key, Piece | bytes]) -> None:
        super().__init__()
        self._contents = {dotted(key): content for key, content in contents.items()}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        content = self._contents[write_item.index.fqn]
        if isinstance(content, bytes):
            return io.BytesIO(content)
        assert write_item.tensor_data is not None
        chunk = write_item.tensor_data.chunk
        start = flat_index(content.shape, chunk.offsets) - content.start
        flat = content.data.to_dense().reshape(-1)
        return flat[start : start + math.prod(chunk.sizes)].view(chunk.sizes)


def save(ranks: Ranks, path: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    contents: dict[Key, Piece | bytes] = {}
    inventories = ranks.gather(lambda: _take_inventory(model, optimizer, contents))
    _check_agreement(inventories)
    entries, items = _plan(inventories)
    with contextlib.ExitStack() as stack:
        name = ranks.gather(
            lambda: stack.enter_context(directory.saving(path)) if ranks.rank == 0 else ""
        )[0]
        # Without copying ahead, which would start CUDA for a model on the CPU.
        writer = _Writer(path / name, per_thread_copy_ahead=0)
        written = ranks.gather(lambda: _write(writer, ranks, items[ranks.rank], contents))

        def finish() -> None:
            if ranks.rank == 0:
                kind = optimizer_state.kind(optimizer) if optimizer else None
                _commit(writer, entries, inventories[0].aliases, written, kind)
                stack.close()

        ranks.together(finish)


def _take_inventory(
    model: nn.Module, optimizer: Optimizer | None, contents: dict[Key, Piece | bytes]
) -> _Inventory:
    state = ModelState(model)
    found = state.contents()
    common: dict[Key, str] = {}
    outline = {f"the parameter {n!r}": str(list(s.shape)) for n, s in state.shards.items()}
    if optimizer is not None:
        outline["the optimizer"] = optimizer_state.kind(optimizer)
        held, common = optimizer_state.contents(state, optimizer)
        found.update(held)
    offers = {}
    for key, content in found.items():
        if isinstance(content, Piece):
            contents[key] = content
            run = (content.start, content.start + content.data.numel())
            offers[key] = _Offer(content.shape, content.data.dtype, run)
        else:
            contents[key], offers[key] = values.encode(key, content), _Offer(None)
    aliases: dict[Key, Key] = {("model", n): ("model", first) for n, first in state.tied.items()}
    return _Inventory(offers, aliases, common, outline)


def _check_agreement(inventories: list[_Inventory]) -> None:
    def disagreement(what: str, one: tuple[int, object], other: tuple[int, object]) -> ValueError:
        return ValueError(
            f"Cannot save: {what} is {one[1]} on rank {one[0]} and {other[1]} on rank {other[0]}. "
            "A checkpoint holds one model and optimizer, which every rank must pass."
        )

    first = inventories[0].outline
    seen: dict[Key, tuple[int, str]] = {}
    for rank, inventory in enumerate(inventories):
        for what in {**first, **inventory.outline}:
            one, other = first.get(what, "absent"), inventory.outline.get(what, "absent")
            if one != other:
                raise disagreement(what, (0, one), (rank, other))
        for key, text in inventory.common.items():
            if seen.setdefault(key, (rank, text))[1] != text:
                raise disagreement(dotted(key), seen[key], (rank, text))


def _plan(inventories: list[_Inventory]) -> tuple[dict[Key, Any], list[list[WriteItem]]]:
    """DCP's record of each key, and what each rank writes. Of replicas, the first counts."""
    entries: dict[Key, Any] = {}
    items: list[list[WriteItem]] = [[] for _ in inventories]
    holders: dict[Key, list[tuple[int, _Offer]]] = {}
    for rank, inventory in enumerate(inventories):
        for key, offer in inventory.offers.items():
            holders.setdefault(key, []).append((rank, offer))
    for key, offers in holders.items():
        name, (rank, first) = dotted(key), offers[0]
        if first.shape is None or first.dtype is None:
            entries[key] = BytesStorageMetadata()
            items[rank].append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
            continue
        size, properties = torch.Size(first.shape), TensorProperties(first.dtype)
        entries[key] = TensorStorageMetadata(properties, size, [])
        covered = 0
        for rank, offer in sorted(offers, key=lambda held: held[1].run[0]):
            start, stop = offer.run
            if (offer.shape, offer.dtype) != (first.shape, first.dtype) or start > covered:
                continue
            for offsets, sizes in chunks(first.shape, covered, stop):
                chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                data = TensorWriteData(chunk, properties, size)
                index = MetadataIndex(name, offsets)
                items[rank].append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                entries[key].chunks.append(chunk)
            covered = max(covered, stop)
        if covered != size.numel():
            raise ValueError(
                f"Cannot save: the ranks' shards of {name} do not make up the whole tensor. "
                "Every rank must run the same optimizer steps on the same model."
            )
    return entries, items


def _write(
    writer: _Writer, ranks: Ranks, items: list[WriteItem], contents: dict[Key, Piece | bytes]
) -> list[tuple[WriteResult, int]]:
    """Writes this rank's file, and returns where each item lies in it, with its checksum."""
    data = Path(writer.path)
    if not data.is_dir():
        raise FileNotFoundError(
            f"Cannot save: {data.parent} is not the directory that rank 0 is saving to. "
            "Pass the same path on every rank, on a file system that they share."
        )
    if not items:
        return []
    plan = writer.prepare_global_plan([SavePlan(items)] * ranks.size)[ranks.rank]
    try:
        results = writer.write_data(plan, _Planner(contents)).wait()
    except (OSError, RuntimeError) as error:
        # torch.save hides a full disk behind an error about its position in the file.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None or cause.errno is None:
            raise
        raise OSError(cause.errno, f"Cannot save to {data.parent}: {cause.strerror}") from error
    written = []
    with open(data / results[0].storage_data.relative_path, "rb") as file:
        for result in results:
            file.seek(result.storage_data.offset)
            written.append((result, zlib.crc32(file.read(result.storage_data.length))))
    return written


def _commit(
    writer: _Writer,
    entries: dict[Key, Any],
    aliases: dict[Key, Key],
    written: list[list[tuple[WriteResult, int]]],
    optimizer: str | None,
) -> None:
    data = Path(writer.path)
    sizes: dict[str, int] = {}
    checksums: dict[str, dict[str, int]] = {}
    results: dict[str, list[WriteResult]] = {}
    for result, checksum in (pair for of_rank in written for pair in of_rank):
        place = result.storage_data
        file = place.relative_path
        sizes[file] = max(sizes.get(file, 0), place.offset + place.length)
        checksums.setdefault(file, {})[str(place.offset)] = checksum
        moved = dataclasses.replace(place, relative_path=f"{data.name}/{file}")
        results.setdefault(result.index.fqn, []).append(
            dataclasses.replace(result, storage_data=moved)
        )
    # A tied parameter has all its names, as in a state dict, and one copy of its bytes.
    for alias, key in aliases.items():
        entries[alias] = entries[key]
        results[dotted(alias)] = [
            dataclasses.replace(result, index=MetadataIndex(dotted(alias), result.index.offset))
            for result in results.get(dotted(key), [])
        ]
    metadata = Metadata(
        {dotted(key): entry for key, entry in entries.items()},
        planner_data={dotted(key): key for key in entries},
    )
    writer.finish(metadata, list(results.values()))
    checksum = zlib.crc32((data / directory.METADATA).read_bytes())
    manifest = directory.Manifest(directory.FORMAT_VERSION, optimizer, checksum, sizes, checksums)
    directory.commit(data.parent, data.name, manifest)
