"""Works out from the `data_parallel` argument which slice of a batch each rank gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import exchange

__tracebackhide__ = True

_FIX = (
    "Give each rank the group that it averages its gradients over, such as mesh['dp']. The groups "
    "must be of one size, and each rank must be in exactly one."
)


@dataclass(frozen=True)
class DataSplit:
    """How a batch is cut among the ranks."""

    slice_of_rank: tuple[int, ...]

    @property
    def slices(self) -> int:
        """The number of equal slices in a batch."""
        return max(self.slice_of_rank) + 1

    @property
    def own_slice(self) -> int:
        """The index of this rank's slice."""
        return self.slice_of_rank[dist.get_rank()]

    def ranks_of(self, index: int) -> list[int]:
        """The ranks that get this slice."""
        return [rank for rank, own in enumerate(self.slice_of_rank) if own == index]

    def mean_by_slice(self, by_rank: Sequence[float | None]) -> list[float]:
        """Averages the losses of each slice's ranks, of which at least one must have a loss."""
        groups = [
            [loss for rank in self.ranks_of(index) if (loss := by_rank[rank]) is not None]
            for index in range(self.slices)
        ]
        return [sum(losses) / len(losses) for losses in groups]


def resolve(data_parallel: object) -> DataSplit:
    """Checks that the ranks' groups partition the world, or raises on every rank. Collective."""
    own: list[int] | dict[str, str]
    try:
        own = _members(data_parallel)
    except (TypeError, ValueError) as error:
        own = {"kind": type(error).__name__, "message": str(error)}
    groups = exchange.gather(own)
    for rank, group in enumerate(groups):
        if isinstance(group, dict):
            kind = TypeError if group["kind"] == "TypeError" else ValueError
            raise kind(f"On rank {rank}, data_parallel {group['message']}")
    for rank, group in enumerate(groups):
        clashing = [other for other in group if groups[other] != group]
        if clashing or len(group) != len(groups[0]):
            other = clashing[0] if clashing else 0
            raise ValueError(
                f"The data_parallel groups do not partition the ranks evenly: rank {rank} gave "
                f"the ranks {group}, and rank {other} gave {groups[other]}. {_FIX}"
            )
    return DataSplit(tuple(group.index(rank) for rank, group in enumerate(groups)))


def _members(value: object) -> list[int]:
    """The global ranks of this rank's group, in the order of their slices."""
    if isinstance(value, bool):
        return list(range(dist.get_world_size())) if value else [dist.get_rank()]
    if isinstance(value, DeviceMesh):
        if value.ndim != 1:
            names = value.mesh_dim_names
            raise ValueError(
                f"is a mesh of {value.ndim} dimensions{f' {names}' if names else ''}. Pass the one "
                "that splits the batch, such as mesh['dp'], or one group of all that do."
            )
        if value.get_coordinate() is None:
            raise ValueError(f"is a mesh that this rank is not in. {_FIX}")
        return [int(rank) for rank in value.mesh]
    if isinstance(value, dist.ProcessGroup):
        try:
            return dist.get_process_group_ranks(value)
        except KeyError:
            raise ValueError(f"is a group that has been destroyed. {_FIX}") from None
    if isinstance(value, int) and value == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"is a group that this rank is not in. {_FIX}")
    raise TypeError(
        f"is {value!r}. It must be True (all ranks split the batch), False (none do), or this "
        "rank's ProcessGroup or 1-D DeviceMesh."
    )
