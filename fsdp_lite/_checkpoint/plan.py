"""Decides, from what every rank holds, what is stored under which key and who writes it.

A *version* of a key is one whole value: a rank's own, or the pieces of the ranks that shard it.
Equal versions are written once. If every rank has the same one, it is stored under the key itself.
Otherwise each rank that holds the key also gets a key of its own, which points at its version.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .._boxes import chunks
from .pieces import Key, Shape, Sharers, dotted, of_rank


@dataclass(frozen=True)
class Offer:
    """What one rank holds of a key."""

    digest: bytes
    sharers: Sharers
    shape: Shape | None = None  # None for a value that is not a tensor
    dtype: torch.dtype | None = None
    run: tuple[int, int] = (0, 0)  # start and stop, in the flattened tensor


@dataclass(frozen=True)
class Inventory:
    """All that one rank holds."""

    offers: dict[Key, Offer]
    tied: dict[Key, Key]  # from a tied parameter's other names to its first
    buffers: set[Key]
    common: dict[Key, tuple[Sharers, str]]  # the text of each value that its sharers agree on
    optimizer: str | None  # its kind


@dataclass
class _Version:
    offers: dict[int, Offer]  # by rank, of the first ranks that have it, who will write it
    holders: list[int] = field(default_factory=list)


class Plan:
    """`members` has the global rank of each inventory's owner."""

    def __init__(self, inventories: list[Inventory], members: list[int]) -> None:
        _check_agreement(inventories)
        self.entries: dict[Key, BytesStorageMetadata | TensorStorageMetadata] = {}
        self.aliases: dict[Key, Key] = {}  # from a key to the one whose bytes it points at
        self.items: list[list[WriteItem]] = [[] for _ in inventories]  # what each rank writes
        self.sources: dict[str, Key] = {}  # the writers' own key for each name in `items`
        self._ranks = {member: rank for rank, member in enumerate(members)}
        self._written: dict[tuple[Key, int], Key] = {}  # where a rank's version of a key is

        offers: dict[Key, dict[int, Offer]] = {}
        for rank, inventory in enumerate(inventories):
            for key, offer in inventory.offers.items():
                offers.setdefault(key, {})[rank] = offer
        for rank, inventory in enumerate(inventories):  # last, so that their first names are placed
            for key, first in inventory.tied.items():
                offers[key] = {**offers.pop(key, {}), rank: inventory.offers[first]}
        for key, by_rank in offers.items():
            self._place(key, self._versions(by_rank), inventories)

    def _versions(self, offers: dict[int, Offer]) -> list[_Version]:
        by_holders: dict[tuple[int, ...], dict[int, Offer]] = {}
        ranks_of: dict[Sharers, tuple[int, ...]] = {}
        for rank, offer in sorted(offers.items()):
            if offer.sharers not in ranks_of:
                present = filter(self._ranks.__contains__, offer.sharers)
                ranks_of[offer.sharers] = tuple(self._ranks[member] for member in present)
            by_holders.setdefault(ranks_of[offer.sharers] or (rank,), {})[rank] = offer
        versions: dict[object, _Version] = {}
        for holders, parts in by_holders.items():
            content = frozenset((o.shape, o.dtype, o.run, o.digest) for o in parts.values())
            versions.setdefault(content, _Version(parts)).holders.extend(holders)
        return list(versions.values())

    def _place(self, key: Key, versions: list[_Version], inventories: list[Inventory]) -> None:
        for version in versions:
            writer = min(version.offers)
            inventory = inventories[writer]
            names = []
            # A buffer's first version stands for all at another world size.
            if len(versions) == 1 or (version is versions[0] and key in inventory.buffers):
                names.append(key)
            if len(versions) > 1 or len(version.holders) < len(inventories):
                names += [of_rank(key, rank) for rank in version.holders]
            written = self._written.get((inventory.tied.get(key, key), writer))
            if written is None:
                written = names[0]
                self._assign(written, inventory.tied.get(key, key), version.offers)
            self.aliases.update({name: written for name in names if name != written})
            self._written.update({(key, rank): written for rank in version.holders})

    def _assign(self, stored: Key, key: Key, offers: dict[int, Offer]) -> None:
        """Records one version, and shares out its chunks among the ranks that hold them."""
        name = dotted(stored)
        self.sources[name] = key
        writer, first = next(iter(offers.items()))
        if first.shape is None or first.dtype is None:
            self.entries[stored] = BytesStorageMetadata()
            self.items[writer].append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
            return
        size, properties = torch.Size(first.shape), TensorProperties(first.dtype)
        entry = self.entries[stored] = TensorStorageMetadata(properties, size, [])
        covered = 0
        for rank, offer in sorted(offers.items(), key=lambda held: held[1].run[0]):
            start, stop = offer.run
            if (offer.shape, offer.dtype) != (first.shape, first.dtype) or start > covered:
                continue
            for offsets, sizes in chunks(first.shape, covered, stop):
                chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                data = TensorWriteData(chunk, properties, size)
                index = MetadataIndex(name, offsets)
                self.items[rank].append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                entry.chunks.append(chunk)
            covered = max(covered, stop)
        if covered != size.numel():
            raise ValueError(
                f"Cannot save: the ranks' shards of {dotted(key)} do not make up the whole tensor. "
                "Every rank must run the same optimizer steps on the same model."
            )


def _check_agreement(inventories: list[Inventory]) -> None:
    seen: dict[tuple[str, Sharers], tuple[int, str]] = {}
    for rank, inventory in enumerate(inventories):
        facts = {("the optimizer", Sharers()): inventory.optimizer or "absent"}
        for key, (sharers, text) in inventory.common.items():
            facts[dotted(key), sharers] = text
        for subject, text in facts.items():
            first, expected = seen.setdefault(subject, (rank, text))
            if text != expected:
                raise ValueError(
                    f"Cannot save: {subject[0]} is {expected} on rank {first} and {text} on rank "
                    f"{rank}. Every rank must pass the same kind of optimizer, and ranks that "
                    "shard a parameter must step it together."
                )
