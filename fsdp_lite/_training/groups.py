"""The ranks that train one model, and how they come to start from the same one."""

from __future__ import annotations

import itertools
import os
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .._collectives import all_gather_objects
from .options import ShardingStrategy

GroupArgument = dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup] | None

_BROADCAST_BYTES = 64 << 20
_node_groups: weakref.WeakKeyDictionary[Any, Groups] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Groups:
    """None stands for a group of this rank alone, with which there is nothing to exchange."""

    shard: dist.ProcessGroup | None  # its members hold different parts of a parameter
    replicate: dist.ProcessGroup | None  # its members hold the same part

    @property
    def both(self) -> list[dist.ProcessGroup]:
        return [group for group in (self.shard, self.replicate) if group is not None]

    @property
    def shard_count(self) -> int:
        return 1 if self.shard is None else self.shard.size()

    @property
    def shard_index(self) -> int:
        return 0 if self.shard is None else self.shard.rank()

    @property
    def size(self) -> int:
        return self.shard_count * (1 if self.replicate is None else self.replicate.size())

    @property
    def index(self) -> int:
        """Of this rank among all of them, counted one shard group after another."""
        replica = 0 if self.replicate is None else self.replicate.rank()
        return replica * self.shard_count + self.shard_index

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        for group in self.both:
            dist.all_reduce(tensor, op, group)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank the first rank's values, in few messages."""
        if self.size == 1:
            return
        for batch in batches((t.data for t in tensors if t.numel()), _BROADCAST_BYTES):
            in_place = len(batch) == 1 and batch[0].is_contiguous()
            flat = batch[0].view(-1) if in_place else torch.cat([t.reshape(-1) for t in batch])
            for group in self.both:
                # As bytes, since no backend takes every dtype.
                dist.broadcast(flat.view(torch.uint8), dist.get_global_rank(group, 0), group)
            if not in_place:
                for tensor, part in zip(batch, flat.split([t.numel() for t in batch]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def require_same(self, facts: Sequence[str], device: torch.device) -> None:
        """Raises on every rank unless all give the same facts about their model."""
        digest = zlib.crc32("\n".join(facts).encode())
        for group in self.both:
            bounds = torch.tensor([digest, -digest], device=device)
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
            if bounds.sum() == 0:
                continue
            everyone = all_gather_objects((dist.get_rank(), facts), group)
            first, expected = everyone[0]
            for rank, found in everyone[1:]:
                for one, other in itertools.zip_longest(expected, found, fillvalue="nothing more"):
                    if one != other:
                        raise ValueError(
                            "every rank must wrap the same model with the same options, but "
                            f"rank {first} has {one} where rank {rank} has {other}"
                        )


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Reading a GPU's tensor makes the host wait, which an ordinary step must not do."""
    return tensor.is_cpu


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Ends the process if the condition is false, without making the host wait for it."""
    # torch's _assert_async on CUDA raises "Message length must be smaller than 255", true or not.
    torch._assert_async(condition, message[:254])


def require(condition: torch.Tensor, message: str, *, waits: bool = False) -> None:
    """Raises unless the condition holds. On a GPU, without `waits`, the device asserts it."""
    if not (waits or is_free_to_read(condition)):
        assert_on_device(condition, message)
    elif not condition:
        raise RuntimeError(message)


def batches(tensors: Iterable[Any], limit: float) -> list[list[Any]]:
    """Runs of tensors of one dtype and device, each closed once it has `limit` bytes."""
    closed = []
    filling: dict[Any, list[Any]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        filling[kind].append(tensor)
        sizes[kind] += tensor.numel() * tensor.element_size()
        if sizes[kind] >= limit:
            closed.append(filling.pop(kind))
            del sizes[kind]
    return closed + list(filling.values())


def choose_groups(given: GroupArgument, strategy: ShardingStrategy) -> Groups:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "there is no process group: call torch.distributed.init_process_group() before "
            "wrapping the model"
        )
    if strategy is ShardingStrategy.HYBRID_SHARD:
        if given is None:
            return _by_node()
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(
                "HYBRID_SHARD takes process_group=(shard_group, replicate_group), or None to "
                "shard within each node"
            )
        shard, replicate = map(_checked, given)
        if shard is not None and replicate is not None:
            members = [set(dist.get_process_group_ranks(group)) for group in (shard, replicate)]
            if len(common := members[0] & members[1]) > 1:
                raise ValueError(
                    "the shard group and the replicate group must have only this rank in "
                    f"common, but both have ranks {sorted(common)}"
                )
        return Groups(shard, replicate)
    group = _checked(dist.group.WORLD if given is None else given)
    return Groups(None, group) if strategy is ShardingStrategy.NO_SHARD else Groups(group, None)


def _checked(group: object) -> dist.ProcessGroup | None:
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the given process group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"process_group must be a ProcessGroup (for HYBRID_SHARD, two), not {group!r}"
        )
    return group if group.size() > 1 else None


def _by_node() -> Groups:
    world, size = dist.group.WORLD, dist.get_world_size()
    local = int(os.environ.get("LOCAL_WORLD_SIZE") or min(torch.cuda.device_count(), size) or size)
    if size % local:
        raise ValueError(
            f"HYBRID_SHARD cannot split {size} ranks into nodes of {local}: pass "
            "process_group=(shard_group, replicate_group)"
        )
    if local == size:
        return Groups(_checked(world), None)
    if local == 1:
        return Groups(None, _checked(world))
    if world not in _node_groups:
        nodes = [list(range(start, start + local)) for start in range(0, size, local)]
        across = [list(range(start, size, local)) for start in range(local)]
        shard, _ = dist.new_subgroups_by_enumeration(nodes)
        replicate, _ = dist.new_subgroups_by_enumeration(across)
        _node_groups[world] = Groups(shard, replicate)
    return _node_groups[world]
