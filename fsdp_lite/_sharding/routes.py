"""Which boxes one rank sends and receives in a step. Needs no process group."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .layout import Box, Layout, teams
from .placements import Partial, Replicate
from .plan import Kind, Step

Teams = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Route:
    teams: Teams  # all the sets of ranks that run this step's collective
    held: Box | None
    wanted: Box | None
    # One entry per member of this rank's team, itself included, by rising rank.
    sends: tuple[Box | None, ...]
    receives: tuple[Box | None, ...]
    position: int  # this rank's entry; -1 if it is in no team
    covered: bool  # the boxes received leave no gap in `wanted`


@functools.lru_cache(maxsize=4096)
def route(step: Step, rank: int, world_size: int) -> Route:
    source, target = step.source, step.target
    if step.kind is Kind.LOCAL:
        all_teams: Teams = ((rank,),)
    elif step.axes is None:
        all_teams = (tuple(range(world_size)),)
    else:
        all_teams = teams(source.mesh, step.axes)
    team = sorted(next((team for team in all_teams if rank in team), ()))
    wanted = target.box(rank)
    receives = tuple(_parcel(step, peer, rank) for peer in team)
    boxes = [box for box in receives if box]
    return Route(
        teams=all_teams,
        held=source.box(rank),
        wanted=wanted,
        sends=tuple(_parcel(step, rank, peer) for peer in team),
        receives=receives,
        position=team.index(rank) if team else -1,
        covered=wanted is None or sum(box.numel for box in set(boxes)) == wanted.numel,
    )


def _parcel(step: Step, sender: int, receiver: int) -> Box | None:
    source, target = step.source, step.target
    held, wanted = source.box(sender), target.box(receiver)
    if held is None or wanted is None:
        return None
    # Where the target is a sum, a value that several ranks could hold goes to the first only.
    terms = target.mesh_dims(Partial)
    if source.mesh == target.mesh:
        terms = tuple(axis for axis in terms if axis in source.mesh_dims(Replicate))
    elif not _serves(source, sender, receiver):
        return None
    return held.overlap(wanted) if target.leads(receiver, terms) else None


def _serves(source: Layout, sender: int, receiver: int) -> bool:
    """Of a box's replicas a rank uses its own, or else takes turns with the other ranks."""
    replicas = next(t for t in teams(source.mesh, source.mesh_dims(Replicate)) if sender in t)
    return sender == (receiver if receiver in replicas else replicas[receiver % len(replicas)])
