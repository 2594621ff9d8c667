"""Saving: the ranks agree on who writes what, write it, and rank 0 commits."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.optim import Optimizer

from .._training.order import Step
from .._training.slots import flats_of
from . import directory, generators, index, optimizer_state, values
from .extra import Extra
from .model_state import ModelState
from .pieces import Key, Piece, Sharers, dotted, flat_index
from .plan import Inventory, Offer, Plan
from .ranks import Ranks


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        # torch would record the absolute path, which is wrong after a move, and private.
        return StorageMeta(save_id=Path(self.path).name)


class _Planner(DefaultSavePlanner):
    def __init__(self, contents: Mapping[Key, Piece | bytes], plan: Plan) -> None:
        super().__init__()
        self._contents = contents
        self._sources = plan.sources

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        content = self._contents[self._sources[write_item.index.fqn]]
        if isinstance(content, bytes):
            return io.BytesIO(content)
        assert write_item.tensor_data is not None
        chunk = write_item.tensor_data.chunk
        start = flat_index(content.shape, chunk.offsets) - content.start
        flat = content.data.to_dense().reshape(-1)
        return flat[start : start + math.prod(chunk.sizes)].view(chunk.sizes)


def save(
    ranks: Ranks, path: Path, model: nn.Module, optimizer: Optimizer | None, extra: Extra
) -> None:
    contents: dict[Key, Piece | bytes] = {}
    inventories = ranks.gather(lambda: _take_inventory(ranks, model, optimizer, extra, contents))
    plan = Plan(inventories, ranks.members)
    ranks.together(lambda: _compare_scalars(model))
    with contextlib.ExitStack() as stack:

        def begin() -> str:
            if ranks.rank != 0:
                return ""
            return stack.enter_context(directory.saving(path, ranks.members, ranks.job_size))

        name = ranks.gather(begin)[0]
        # Without copying ahead, which would start CUDA for a model on the CPU.
        writer = _Writer(path / name, per_thread_copy_ahead=0)
        planner = _Planner(contents, plan)
        written = ranks.gather(lambda: _write(writer, ranks, plan.items[ranks.rank], planner))

        def finish() -> None:
            if ranks.rank == 0:
                _commit(writer, plan, written, inventories[0].optimizer, ranks)
                stack.close()

        ranks.together(finish)


def _compare_scalars(model: nn.Module) -> None:
    step = Step("save", "calls save_checkpoint()", "save_checkpoint()", routine=False)
    flats = [flat for flat in flats_of(model.modules()) if flat.sharded]
    for flat in {flat.groups: flat for flat in flats}.values():
        flat.compare_scalars(step)
    if any(flat.may_be_mixed for flat in flats):
        raise RuntimeError(
            "Cannot save: an earlier error found that the ranks had used different numbers on a "
            "sharded tensor, so the shards may not belong together. Load the model and its "
            "optimizer again, as with load_checkpoint(). To keep these weights all the same, save "
            "full_state_dict(model) elsewhere."
        )


def _take_inventory(
    ranks: Ranks,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Extra,
    contents: dict[Key, Piece | bytes],
) -> Inventory:
    """Describes what this rank holds, and puts the data itself in `contents`."""
    state = ModelState(model)
    for flat in flats_of(model.modules()):
        flat.writes.copies.require_unwritten(thoroughly=True)
    found = {**state.hooks.contents(), **state.contents(), **extra.contents(state)}
    common: dict[Key, tuple[Sharers, str]] = {}
    kind = None
    if optimizer is not None:
        kind = optimizer_state.kind(optimizer)
        held, common = optimizer_state.contents(state, optimizer)
        found.update(held)
        found[generators.KEY] = generators.states(model)  # last: the user's code may have drawn
    offers = {}
    for key, content in found.items():
        sharers = common[key][0] if key in common else ()
        if isinstance(content, Piece):
            contents[key] = content
            sharers = sharers or content.sharers
            has_replicas = max(len(sharers), 1) < ranks.size
            digest = values.elements_digest(content.data) if has_replicas else b""
            run = (content.start, content.start + content.data.numel())
            offers[key] = Offer(digest, sharers, content.shape, content.data.dtype, run)
        else:
            contents[key], digest = values.encode(key, content)
            offers[key] = Offer(digest, sharers)
    tied: dict[Key, Key] = {("model", n): ("model", first) for n, first in state.tied.items()}
    return Inventory(offers, tied, state.buffer_keys, common, kind)


def _write(
    writer: _Writer, ranks: Ranks, items: list[WriteItem], planner: _Planner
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
        results = writer.write_data(plan, planner).wait()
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
    plan: Plan,
    written: list[list[tuple[WriteResult, int]]],
    optimizer: str | None,
    ranks: Ranks,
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
    entries = dict(plan.entries)
    for alias, key in plan.aliases.items():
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
    checksum = zlib.crc32((data / index.METADATA).read_bytes())
    manifest = index.Manifest(
        index.FORMAT_VERSION, optimizer, checksum, sizes, checksums, ranks.members, ranks.job_size
    )
    directory.commit(data, manifest)
