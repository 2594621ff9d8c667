"""This rank's place in the default process group: its device and its subgroups."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from .layout import Layout, Shape, make_layout
from .placements import ChunkShardingSpec, ProcessMesh, Shard, parse_placement
from .routes import Teams

# torch owns the groups. Holding one here would keep its threads and sockets past
# destroy_process_group(). None stands for a group that this rank is not in.
_Groups = dict[frozenset[int], "weakref.ref[dist.ProcessGroup] | None"]
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, _Groups] = weakref.WeakKeyDictionary()


def default_group() -> dist.ProcessGroup:
    group = dist.group.WORLD
    if group is None:
        raise RuntimeError(
            "sharded tensors need the default process group: "
            "call torch.distributed.init_process_group() first"
        )
    return group


def team_group(teams: Teams) -> dist.ProcessGroup | None:
    """The group of this rank's team. Every rank must call, as any may have to be created."""
    world = default_group()
    if len(teams[0]) == world.size():
        return world
    known = _subgroups.setdefault(world, {})
    mine = None
    for team in map(frozenset, teams):
        if team not in known:
            group = dist.new_group(sorted(team))
            known[team] = weakref.ref(group) if world.rank() in team else None
        if reference := known[team]:
            mine = reference()
    return mine


def check_in_world(rank: int, owner: object) -> None:
    size = default_group().size()
    if not 0 <= rank < size:
        raise ValueError(
            f"{owner} names rank {rank}, which is outside the world: "
            f"world size is {size}, so ranks go from 0 to {size - 1}"
        )


def locate(spec: Any, placements: Any, shape: Shape) -> tuple[Layout, torch.device | None]:
    """Read either description of a layout. A spec also names this rank's device."""
    if isinstance(spec, ProcessMesh):
        if placements is None:
            raise TypeError(f"{spec} needs placements, one per mesh dim: placements=[Shard(0)]")
        check_in_world(max(spec.ranks), spec)
        return make_layout(spec, placements, shape), None
    if not isinstance(spec, ChunkShardingSpec):
        raise TypeError(f"expected fsdp_lite's ChunkShardingSpec or ProcessMesh, not {spec!r}")
    if placements is not None:
        raise TypeError("a ChunkShardingSpec has its own placements: pass no others")
    devices = dict(map(parse_placement, spec.placements))
    check_in_world(max(devices), spec)
    layout = make_layout(ProcessMesh(list(devices)), [Shard(spec.dim)], shape)
    # A rank that is left out joins collectives from its current device of the same kind.
    kind = torch.device(next(iter(devices.values())).type)
    device = devices.get(default_group().rank(), kind)
    if kind.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"{spec} needs {device}, but this process sees {torch.cuda.device_count()} GPUs"
        )
    return layout, device
