"""Carry out a plan on this rank's local tensor. Every rank of the world takes part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _collectives
from .layout import Box, Layout, teams
from .plan import Kind, Step, plan
from .routes import Route, route
from .world import default_group, team_group

# Neither gloo nor NCCL adds these.
_ADDED_AS = {torch.bool: torch.int32, torch.int16: torch.int32}


def move(local: Tensor, source: Layout, target: Layout) -> Tensor:
    """The local tensor in the target layout. It may be a view of `local`, which stays as it is."""
    for step in plan(source, target):
        local = run_step(step, local)
    return local


def run_step(step: Step, local: Tensor) -> Tensor:
    return start_step(step, local)()


def start_step(step: Step, local: Tensor) -> Callable[[], Tensor]:
    """Returns what gives the result. An all-reduce runs in the background until that is called."""
    world = default_group()
    way = route(step, world.rank(), world.size())
    if step.kind is Kind.LOCAL:
        result = _cut(way, local)
    elif (group := team_group(way.teams)) is None:
        result = local.new_empty(0)
    elif step.kind is Kind.ALL_REDUCE:
        return _start_all_reduce(local, group)
    elif step.kind is Kind.ALL_GATHER:
        result = _all_gather(way, local, group)
    elif step.kind is Kind.REDUCE_SCATTER:
        result = _reduce_scatter(way, local, group)
    else:
        result = _all_to_all(way, local, group)
    return lambda: result


def take_local(whole: Tensor, layout: Layout) -> Tensor:
    """This rank's part of a tensor that all ranks have. It may be a view."""
    if default_group().rank() not in layout.mesh.ranks:
        return whole.new_empty(0)
    return move(whole, layout.replicated(), layout)


def copy_from_leader(local: Tensor, layout: Layout, axes: tuple[int, ...]) -> None:
    """Overwrite a contiguous local tensor with that of the first rank along those mesh dims."""
    if not axes:
        return
    all_teams = teams(layout.mesh, axes)
    group = team_group(all_teams)
    if group is not None and local.numel():
        rank = default_group().rank()
        leader = next(team[0] for team in all_teams if rank in team)
        dist.broadcast(as_bytes(local), leader, group)


def as_bytes(contiguous: Tensor) -> Tensor:
    """Backends carry only some dtypes, but all carry bytes."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def unshared(result: Tensor, source: Tensor) -> Tensor:
    """`result`, contiguous and in memory that `source` does not use."""
    if result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        return result.clone(memory_format=torch.contiguous_format)
    return result.contiguous()


def _cut(way: Route, local: Tensor) -> Tensor:
    (box,) = way.receives
    if box is None:
        return _blank(way, local)
    piece = local if box == way.held else local[_index(box, way.held)]
    if box == way.wanted:
        return piece
    result = _blank(way, local)
    result[_index(box, way.wanted)] = piece
    return result


def _start_all_reduce(local: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    dtype = local.dtype
    total = local.to(_ADDED_AS.get(dtype, dtype), copy=True, memory_format=torch.contiguous_format)
    pending = _collectives.all_reduce(total, group)
    return lambda: pending.wait().to(dtype)


def _all_gather(way: Route, local: Tensor, group: dist.ProcessGroup) -> Tensor:
    width = max(_counts(way.receives))
    if width == 0:
        return _blank(way, local)
    mine = _pack(local, way.held, (way.sends[way.position],), (width,))
    everyone = _collectives.all_gather(as_bytes(mine), group).wait().view(-1).view(local.dtype)
    return _unpack(everyone, way, way.receives, (width,) * len(way.receives))


def _reduce_scatter(way: Route, local: Tensor, group: dist.ProcessGroup) -> Tensor:
    width = max(_counts(way.sends))
    if width == 0:
        return _blank(way, local)
    terms = _pack(local, way.held, way.sends, (width,) * len(way.sends))
    terms = terms.to(_ADDED_AS.get(local.dtype, local.dtype))
    total = _collectives.reduce_scatter(terms.view(-1, width), group).wait()
    return _unpack(total.to(local.dtype), way, (way.receives[way.position],), (width,))


def _all_to_all(way: Route, local: Tensor, group: dist.ProcessGroup) -> Tensor:
    sent, received = _counts(way.sends), _counts(way.receives)
    outgoing = _pack(local, way.held, way.sends, sent)
    incoming = local.new_empty(sum(received))
    size = local.element_size()
    dist.all_to_all_single(
        as_bytes(incoming),
        as_bytes(outgoing),
        [count * size for count in received],
        [count * size for count in sent],
        group,
    )
    return _unpack(incoming, way, way.receives, received)


Boxes = tuple[Box | None, ...]


def _pack(local: Tensor, held: Box | None, boxes: Boxes, widths: tuple[int, ...]) -> Tensor:
    """Lay boxes end to end in a flat buffer, each padded with zeros to its width."""
    if _is_flat(held, boxes, widths):
        return local.resolve_conj().resolve_neg().contiguous().view(-1)
    buffer = local.new_empty(sum(widths))
    for box, slot in zip(boxes, buffer.split(widths), strict=True):
        used = box.numel if box else 0
        if box:
            slot[:used].view(box.sizes).copy_(local[_index(box, held)])
        if used < len(slot):
            slot[used:].zero_()
    return buffer


def _unpack(buffer: Tensor, way: Route, boxes: Boxes, widths: tuple[int, ...]) -> Tensor:
    if way.wanted and _is_flat(way.wanted, boxes, widths):
        return buffer.view(way.wanted.sizes)
    result = _blank(way, buffer)
    written = set()
    for box, slot in zip(boxes, buffer.split(widths), strict=True):
        if box:
            place, piece = result[_index(box, way.wanted)], slot[: box.numel].view(box.sizes)
            if box in written:  # a further term of a sum
                place.add_(piece)
            else:
                place.copy_(piece)
                written.add(box)
    return result


def _blank(way: Route, like: Tensor) -> Tensor:
    sizes = way.wanted.sizes if way.wanted else (0,)
    return like.new_empty(sizes) if way.covered else like.new_zeros(sizes)


def _counts(boxes: Sequence[Box | None]) -> tuple[int, ...]:
    return tuple([box.numel if box else 0 for box in boxes])


_index = functools.lru_cache(maxsize=16384)(Box.index)


@functools.lru_cache(maxsize=4096)
def _is_flat(outer: Box | None, boxes: Boxes, widths: tuple[int, ...]) -> bool:
    """Whether a tensor that holds `outer` already is the packed buffer, so needs no copy."""
    if outer is None or widths != _counts(boxes) or sum(widths) != outer.numel:
        return False
    if not outer.sizes:
        return True
    row = outer.offsets[0]
    for box in filter(None, boxes):
        if box.offsets[0] != row or box.sizes[1:] != outer.sizes[1:]:
            return False
        row += box.sizes[0]
    return True
