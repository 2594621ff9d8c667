"""How parameters are laid out and split.

unit     a module wrapped by FSDP, less the units inside it
flat     parameters of one unit and one dtype, end to end, cut into one equal chunk for each rank
chunk    this rank's part of a flat
shard    the part of one parameter that lies in the chunk: the optimizer's nn.Parameter
buffer   a whole flat, gathered for a while
weight   a full-shaped parameter in a buffer: what the module's code sees
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _collectives
from . import order
from .groups import Groups, is_free_to_read
from .guards import unguarded
from .options import MixedPrecision
from .order import SAME_UNITS, Step
from .shard_tensor import mark, marked_alias
from .tags import Cut, Role, Tag

_TAGS = 127  # every dtype but bool holds 1..127 exactly
_homes: Any = WeakIdKeyDictionary()
_flats: weakref.WeakSet[Flat] = weakref.WeakSet()


@dataclass(frozen=True)
class Place:
    """Where one parameter lies."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # in the flat
    local: tuple[int, int]  # where its shard starts and ends in the chunk
    start: int  # of the shard, in the flattened parameter

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.as_strided(self.shape, self.strides, self.offset)


class Flat:
    """Takes over the parameters: each keeps its identity, and its data becomes its shard."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        groups: Groups,
        *,
        serial: int,
        device: torch.device,
        precision: MixedPrecision,
        reshards: bool,
    ) -> None:
        self.parameters = list(parameters)
        self.groups = groups
        self.serial = serial  # the same on every rank
        self.sharded = groups.shard is not None
        self.reshards = reshards and self.sharded  # frees its buffer after forward
        self.unit_name = "a unit"
        self.names = [""] * len(parameters)
        self.syncs = True  # False under no_sync()
        self.summoned: list[nn.Parameter] | None = None
        self.guarded = [False] * len(parameters)  # see guards.guard_shards()

        dtype = parameters[0].dtype
        low = precision if dtype.is_floating_point else MixedPrecision()
        self.compute_dtype = low.param_dtype or dtype
        self.reduce_dtype = low.reduce_dtype or self.compute_dtype
        self.chunk_size, self.places = _lay_out(parameters, groups, device)
        edges = [0, *(edge for place in self.places for edge in place.local), self.chunk_size]
        self._local_sizes = [end - start for start, end in itertools.pairwise(edges)]
        self.cuts = [_cut_of(place, self.chunk_size, groups) for place in self.places]
        self._gradient_tags = [Tag(cut, Role.GRADIENT) for cut in self.cuts]
        self._offsets = [place.offset for place in self.places]

        whole = torch.zeros(self.chunk_size * groups.shard_count, dtype=dtype, device=device)
        for parameter, place in zip(parameters, self.places, strict=True):
            place.within(whole).copy_(parameter.detach())
        groups.broadcast([whole])
        # Both ends name the flat, so that a gather that met another unit's can be told.
        whole[0] = whole[-1] = 1 + serial % _TAGS
        self._tag = whole[0].item()
        self.chunk = self.own_part(whole).clone() if self.sharded else whole
        self._shards = self.split(self.chunk)
        self._addresses = [shard.data_ptr() for shard in self._shards]
        for index, parameter in enumerate(parameters):
            parameter.grad = None
            parameter.data = self._shards[index]
            if self.sharded:
                mark(parameter, Tag(self.cuts[index], Role.PARAMETER))
            _homes[parameter] = weakref.ref(self), index
        _flats.add(self)

    def own_part(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.narrow(0, self.groups.shard_index * self.chunk_size, self.chunk_size)

    def split(self, chunk: torch.Tensor) -> Sequence[torch.Tensor]:
        """The shards in a chunk, as views."""
        if self.sharded:
            return chunk.split_with_sizes(self._local_sizes)[1::2]
        return [place.within(chunk) for place in self.places]

    def set_grad(self, index: int, shard: torch.Tensor) -> None:
        grad = marked_alias(shard, self._gradient_tags[index]) if self.sharded else shard
        self.parameters[index].grad = grad

    def join(self, fulls: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """A new buffer from full-shaped tensors, with zeros for None and between them."""
        zeros = functools.partial(self.chunk.new_zeros, dtype=self.compute_dtype)
        parts, end = [], 0
        for place, full in zip(self.places, fulls, strict=True):
            if full is not None:
                if end < place.offset:
                    parts.append(zeros(place.offset - end))
                parts.append(full.reshape(-1) if len(place.shape) != 1 else full)
                end = place.offset + full.numel()
        parts.append(zeros(self.chunk_size * self.groups.shard_count - end))
        return torch.cat(parts)

    def cut(self, full: torch.Tensor, index: int) -> torch.Tensor:
        """This rank's part of a tensor that has the full shape of a parameter."""
        if not self.sharded:
            return full
        start = self.places[index].start
        return full.reshape(-1)[start : start + self._shards[index].numel()]

    def index_at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def start_gather(self, dtype: torch.dtype, call: str = "") -> _collectives.Pending:
        """`call` names the method that asks for it, if that is not forward or backward."""
        with unguarded():
            self._reclaim_shards()
        return self.start_gather_of(self.chunk.to(dtype), call)

    def start_gather_of(self, chunk: torch.Tensor, call: str) -> _collectives.Pending:
        group = self.groups.shard
        if group is None:
            return _collectives.Pending((), lambda: chunk)
        if call:
            doing = f"gathers {self.unit_name} for {call}"
            step = Step(f"summon {self.serial}", doing, call, routine=False)
        else:
            step = Step(f"gather {self.serial}", f"needs {self.unit_name}")
        return order.start(group, step, lambda: _collectives.all_gather(chunk, group))

    def finish_gather(self, pending: _collectives.Pending) -> torch.Tensor:
        buffer = pending.wait().view(-1)
        if not self.sharded:
            return buffer
        if not is_free_to_read(buffer):
            torch._assert_async((buffer[0] == self._tag) & (buffer[-1] == self._tag), SAME_UNITS)
            return buffer
        for tag in buffer[:: len(buffer) - 1].tolist():
            if tag != self._tag:
                others = [flat for flat in _flats if flat._tag == tag]
                other = min(others, key=lambda f: abs(f.serial - self.serial), default=None)
                raise RuntimeError(
                    f"this rank needs {self.unit_name} while another rank needs "
                    f"{other.unit_name if other else 'a different unit'}. {SAME_UNITS}"
                )
        return buffer

    def keep_changes(self, buffer: torch.Tensor, weights: Sequence[torch.Tensor]) -> None:
        """Copies back what a forward wrote to its weights; through `.data`, that leaves no sign."""
        base, width = buffer.data_ptr(), buffer.element_size()
        for weight, place in zip(weights, self.places, strict=True):
            if weight.data_ptr() != base + place.offset * width and weight.numel():
                place.within(buffer).copy_(weight.detach())
        part = self.own_part(buffer)
        if part.dtype != self.chunk.dtype:
            torch.where(part != self.chunk.to(part.dtype), part, self.chunk, out=self.chunk)
        elif self.sharded:
            self.chunk.copy_(part)

    def _reclaim_shards(self) -> None:
        """Follows `parameter.data = ...`, which points a shard away from the chunk."""
        for index, parameter in enumerate(self.parameters):
            if parameter.data_ptr() == self._addresses[index]:
                continue
            shard = self._shards[index]
            was, now = ((tuple(t.shape), t.dtype, str(t.device)) for t in (shard, parameter))
            if was != now:
                raise RuntimeError(
                    f"the shard of {self.names[index]!r} has changed from {was} to {now}. Move "
                    "and cast a model before wrapping it, and set its weights inside "
                    "FSDP.summon_full_params() or with load_full_state_dict()."
                )
            shard.copy_(parameter.detach())
            parameter.data = shard


def home_of(parameter: torch.Tensor) -> tuple[Flat, int] | None:
    """The flat that has taken over this parameter, and the parameter's index in it."""
    reference, index = _homes.get(parameter, (lambda: None, 0))
    flat = reference()
    return None if flat is None else (flat, index)


def _lay_out(
    parameters: Sequence[nn.Parameter], groups: Groups, device: torch.device
) -> tuple[int, list[Place]]:
    step = 1 if device.type == "cpu" else 8  # GPU kernels want 16-byte alignment

    def aligned(count: int) -> int:
        return -(-count // step) * step

    offsets, end = [], 1  # the first and the last element are tags
    for parameter in parameters:
        offsets.append(aligned(end))
        end = offsets[-1] + parameter.numel()
    size = aligned(-(-(end + 1) // groups.shard_count))
    low = size * groups.shard_index
    places = []
    for parameter, offset in zip(parameters, offsets, strict=True):
        shape, numel = parameter.shape, parameter.numel()
        first, last = (min(max(edge - low, 0), size) for edge in (offset, offset + numel))
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        start = min(max(low - offset, 0), numel)
        places.append(Place(shape, strides, offset, (first, last), start))
    return size, places


def _cut_of(place: Place, chunk_size: int, groups: Groups) -> Cut:
    """The key fixes every rank's shard, so that all ranks agree on whether two cuts are equal."""
    numel = place.shape.numel()
    first_rank = place.offset // chunk_size if numel else 0
    head = min(numel, (first_rank + 1) * chunk_size - place.offset) if numel else 0
    edges = first_rank, head, min(chunk_size, numel - head)
    return Cut(tuple(place.shape), (tuple(place.shape), groups.shard_index, *edges), groups)
