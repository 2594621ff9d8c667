"""Notices ranks that compute on their shards with different scalars, such as learning rates.

An elementwise operation sends nothing, so such ranks would each make a part of another tensor.
Each operation therefore adds a digest of its scalars to the shard group's ledger, wherever its
result goes. The ranks compare their ledgers in exchanges that they make anyway: the first gather
of a forward, the vote that ends a backward, and each gather of a whole tensor.

Shards also fail to belong together if the ranks took them at different times, as when each keeps
the weights of its own best loss. So a result has an *origin*, a digest of when and how it was made,
which enters the ledger once the result is written somewhere, gathered or saved.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._checksum import quick_checksum
from .groups import require

Digest = int | torch.Tensor  # a tensor once a scalar on a GPU is in it, which the host cannot read

DIFFER = (
    "the ranks have used different numbers on a sharded tensor, such as a learning rate that each "
    "set from its own loss, a state that each loaded, or a copy that each took at another step; or "
    "they have not made the same operations. So its shards do not belong together. Give every rank "
    "the same values. For work of this rank's own, use fsdp_lite.local_shard(tensor) or "
    "FSDP.summon_full_params(model)."
)

_MASK = 2**62 - 1


class Ledger:
    """The sum of the digests since the ranks of one shard group last compared it.

    A CUDA graph replays only the device's work. So during a capture, digests are added to a tensor
    that outlives the graph, and each replay adds them again, from the values of that moment.
    """

    def __init__(self) -> None:
        self.mismatches = 0  # the comparisons that failed
        self._clock = 0  # the comparisons so far
        self._digest: Digest = 0
        self._replayed: torch.Tensor | None = None
        self._has_graph = False

    def _is_capturing(self) -> bool:
        return self._replayed is not None and torch.cuda.is_current_stream_capturing()

    def add(self, digest: Digest) -> None:
        if isinstance(digest, int) and not digest:
            return
        if self._replayed is not None and self._is_capturing():
            self._replayed.add_(digest)
            self._has_graph = True
        else:
            self._digest = _sum(self._digest, digest)

    def origin(self, *how: object) -> int:
        """Of a result that is made now."""
        return zlib.crc32(repr((self._clock, how)).encode())

    def note(self, values: Iterable[Any], origin: int = 0) -> None:
        """Adds the digest of the numbers among these: Python's, numpy's and plain tensors."""
        numbers: list[complex] = []
        for value in values:
            if isinstance(value, int | float | complex):
                numbers.append(complex(value))
            elif isinstance(value, torch.Tensor) and not value.is_cpu:
                self.add(quick_checksum(value))
            elif hasattr(value, "reshape"):
                numbers += map(complex, value.reshape(-1).tolist())
        if numbers:
            self.add(zlib.crc32(repr(numbers).encode(), origin))

    def take(self) -> Digest:
        """The sum, which starts again. A graph takes only what graphs have added."""
        self._clock += 1
        digest: Digest = 0
        is_capturing = self._is_capturing()
        if not is_capturing:
            digest, self._digest = self._digest, 0
        if self._replayed is not None and (is_capturing or self._has_graph):
            digest = _sum(self._replayed, digest)
            self._replayed.zero_()
        return digest

    def require_equal(self, are_equal: torch.Tensor, *, waits: bool) -> None:
        """Takes the result of a comparison. Without `waits`, a GPU asserts it."""
        try:
            require(are_equal, DIFFER, waits=waits)
        except RuntimeError:
            self.mismatches += 1
            raise


_ledgers: weakref.WeakKeyDictionary[dist.ProcessGroup, Ledger] = weakref.WeakKeyDictionary()


def ledger_of(group: dist.ProcessGroup | None, device: torch.device) -> Ledger:
    """With no shard group there is nothing to compare, and nobody reads what is added."""
    if group is None:
        return Ledger()
    ledger = _ledgers.setdefault(group, Ledger())
    if device.type == "cuda" and ledger._replayed is None:
        ledger._replayed = torch.zeros((), dtype=torch.int64, device=device)
    return ledger


def _sum(one: Digest, other: Digest) -> Digest:
    if isinstance(one, int):
        return (one + other) & _MASK if isinstance(other, int) else other + one
    return one + (other if isinstance(other, int) else other.to(one.device))
