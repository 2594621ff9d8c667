"""Notices ranks that compute on their shards with different scalars, such as learning rates.

An elementwise operation sends nothing, so such ranks would each make a part of another tensor.
Each result therefore carries a digest of the scalars that went into it. A write to a model adds
that to the shard group's ledger. The ranks compare digests in exchanges that they make anyway.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._checksum import quick_checksum
from .groups import Groups

Digest = int | torch.Tensor  # a tensor once a scalar on a GPU is in it, which the host cannot read

DIFFER = (
    "the ranks have used different numbers on a sharded parameter or gradient, such as a learning "
    "rate that each set from its own loss, so its shards do not belong together. Give every rank "
    "the same number, by an all-reduce. To use a number of this rank's own, work on "
    "fsdp_lite.local_shard(tensor) or inside FSDP.summon_full_params(model)."
)

_MASK = 2**62 - 1


@dataclass
class Ledger:
    """The writes to the models of one shard group since its ranks last compared them."""

    digest: Digest = 0
    is_due: bool = False  # a parameter was written outside a step, so no backward need follow

    def add(self, digest: Digest) -> None:
        self.digest = total((self.digest, digest))

    def take(self) -> Digest:
        digest, self.digest, self.is_due = self.digest, 0, False
        return digest


_ledgers: weakref.WeakKeyDictionary[dist.ProcessGroup, Ledger] = weakref.WeakKeyDictionary()


def ledger(groups: Groups) -> Ledger:
    """With no shard group there is nothing to compare, and what is added is forgotten."""
    return Ledger() if groups.shard is None else _ledgers.setdefault(groups.shard, Ledger())


def digest_of(values: Iterable[object]) -> Digest:
    """Of the numbers and the plain tensors of one element among the values."""
    numbers: list[complex] = []
    on_device: list[Digest] = []
    for value in values:
        if isinstance(value, int | float | complex):
            numbers.append(complex(value))
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            if value.is_cpu:
                numbers.append(complex(value.item()))
            elif not (value.is_cuda and torch.cuda.is_current_stream_capturing()):
                on_device.append(quick_checksum(value))
    return total([zlib.crc32(repr(numbers).encode()) if numbers else 0, *on_device])


def total(digests: Iterable[Digest]) -> Digest:
    on_host, on_device = 0, None
    for digest in digests:
        if isinstance(digest, int):
            on_host = (on_host + digest) & _MASK
        else:
            on_device = digest if on_device is None else on_device + digest.to(on_device.device)
    if on_device is None:
        return on_host
    return on_device + on_host if on_host else on_device
