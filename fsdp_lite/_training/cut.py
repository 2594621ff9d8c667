"""Which elements of one tensor each rank holds, and the exchanges that join them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import _collectives
from .._checksum import checksum
from . import order, scalars
from .groups import Groups
from .order import Step


class Edges(NamedTuple):
    """Where a flattened tensor is split. Pickles hold these fields, so they must not change."""

    numel: int
    ranks: int  # in the shard group
    own: int  # this rank's index in it
    first: int  # the index of the rank that holds element 0
    head: int  # how many elements that rank holds
    size: int  # how many each later rank holds, until they run out

    @classmethod
    def within(cls, chunk_size: int, offset: int, numel: int, groups: Groups) -> Edges:
        """Of the elements from `offset` on, in a flat of which each rank holds `chunk_size`."""
        first = offset // chunk_size if numel else 0
        head = min(numel, (first + 1) * chunk_size - offset)
        size = min(chunk_size, numel - head)
        return cls(numel, groups.shard_count, groups.shard_index, first, head, size)

    def start_of(self, rank: int) -> int:
        if rank <= self.first:
            return 0
        return min(self.numel, self.head + (rank - self.first - 1) * self.size)

    @property
    def span(self) -> slice:
        """This rank's elements."""
        return slice(self.start_of(self.own), self.start_of(self.own + 1))

    @property
    def holders(self) -> slice:
        """The ranks that hold some element."""
        later = -(-(self.numel - self.head) // self.size) if self.size else 0
        return slice(self.first, self.first + 1 + later)


@dataclass
class Cut:
    """How a parameter is split, and all that is computed from it element by element.

    Shards with equal cuts hold the same elements, and all ranks agree on which cuts are equal.
    """

    edges: Edges
    groups: Groups | None  # None if it was unpickled, since a file cannot name a process group
    device: torch.device = field(compare=False)  # on which the groups communicate
    name: str = field(default="", compare=False)
    # The shard group's. One that was unpickled has its own, until it meets a live one.
    ledger: scalars.Ledger = field(default_factory=scalars.Ledger, compare=False, repr=False)

    def lines_up_with(self, other: Cut) -> bool:
        if self.edges != other.edges:
            return False
        return self.groups is None or other.groups is None or self.groups == other.groups

    def __hash__(self) -> int:
        return hash(self.edges)

    def __deepcopy__(self, memo: object) -> Cut:
        return self

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a whole tensor; a view of it, if it is contiguous."""
        return whole.reshape(-1)[self.edges.span]

    def take_loaded(self, whole: torch.Tensor) -> torch.Tensor:
        """As `take`, for a value that each rank has loaded. If they differ, the ledger shows it."""
        if not whole.is_meta:
            self.ledger.add(int(checksum(whole)))
        return self.take(whole)

    def gather(self, shard: torch.Tensor, step: Step) -> torch.Tensor:
        """The flattened whole, in new memory. Every rank of the shard group calls it."""
        edges = self.edges
        width = max(edges.head, edges.size)
        # The first part lies at the end of its row, so that the rows join into one run.
        gap = width - edges.head
        row = shard.new_zeros(width)
        start = gap if edges.own == edges.first else 0
        row[start : start + len(shard)] = shard
        rows = self.stack(row, step).view(-1)
        return rows.narrow(0, edges.first * width + gap, edges.numel).clone()

    def stack(self, part: torch.Tensor, step: Step, *, waits: bool = False) -> torch.Tensor:
        """The vector that each rank of the shard group gives, as the rows of a matrix.

        The ranks compare their ledgers on the way. With `waits`, the host waits for a GPU, so
        that a difference is an exception and not a device-side assertion.
        """
        return self.start_stack(part, step, waits=waits).wait()

    def start_stack(
        self, part: torch.Tensor, step: Step, *, waits: bool = False
    ) -> _collectives.Pending:
        group = self.live_groups().shard
        assert group is not None
        label = torch.empty(1, dtype=torch.int64, device=self.device).fill_(self.ledger.take())
        # As bytes, since no backend takes every dtype.
        sent = torch.cat([part.to(self.device).view(torch.uint8), label.view(torch.uint8)])
        pending = order.start(group, step, functools.partial(_collectives.all_gather, sent, group))

        @functools.cache
        def finish() -> torch.Tensor:
            rows, labels = pending.wait().split([part.nbytes, label.nbytes], 1)
            self.ledger.require_equal((labels == labels[0]).all(), waits=waits)
            whole = torch.empty(self.edges.ranks, len(part), dtype=part.dtype, device=self.device)
            if len(part):
                whole.view(torch.uint8).copy_(rows)
            return whole.to(part.device)

        return _collectives.Pending((), finish)

    def live_groups(self) -> Groups:
        if self.groups is None:
            raise RuntimeError(
                f"this needs the whole of a tensor that was pickled with only shard "
                f"{self.edges.own} of {self.edges.ranks} of {self.name!r}. On the rank that saved "
                "it, copy it into the parameter or load it into the optimizer; "
                "fsdp_lite.local_shard() gives its elements. To save whole tensors, use "
                "save_checkpoint(), full_state_dict() or FSDP.summon_full_params()."
            )
        return self.groups
