"""How parameters are laid out and split.

unit     a module wrapped by FSDP, less the units inside it
flat     parameters of one unit and one dtype, end to end, cut into one equal chunk for each rank
chunk    this rank's part of a flat
shard    the part of one parameter that lies in the chunk; an FSDPTensor shows it as the whole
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
from . import order, scalars
from .cut import Cut, Edges
from .fsdp_tensor import (
    MOVE_BEFORE_WRAPPING,
    FSDPTensor,
    Run,
    Writes,
    become_sharded,
    whole_run,
)
from .groups import Groups, assert_on_device, is_free_to_read
from .guards import settled
from .options import MixedPrecision
from .order import SAME_UNITS, Step
from .outsiders import note_wrapped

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

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.as_strided(self.shape, self.strides, self.offset)


class Flat:
    """Takes over the parameters: each keeps its identity, and if sharded becomes an FSDPTensor."""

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
        self.guarded = [False] * len(parameters)  # see guards.guard_parameters()

        dtype = parameters[0].dtype
        low = precision if dtype.is_floating_point else MixedPrecision()
        self.compute_dtype = low.param_dtype or dtype
        self.reduce_dtype = low.reduce_dtype or self.compute_dtype
        self.chunk_size, self.places = _lay_out(parameters, groups, device)
        edges = [0, *(edge for place in self.places for edge in place.local), self.chunk_size]
        self._local_sizes = [end - start for start, end in itertools.pairwise(edges)]
        self.ledger = scalars.ledger_of(groups.shard, device)
        self._mismatches = [self.ledger.mismatches] * len(parameters)
        spans = (
            Edges.within(self.chunk_size, p.offset, p.shape.numel(), groups) for p in self.places
        )
        self.cuts = [Cut(span, groups, device, ledger=self.ledger) for span in spans]
        self.writes = Writes()
        self.gradient_writes = Writes(is_of_gradients=True)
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
        self._left: set[int] = set()  # see _leave_chunk()
        self._runs = [Run(*pair, self.writes) for pair in zip(self._shards, self.cuts, strict=True)]
        for index, parameter in enumerate(parameters):
            parameter.grad = None
            if self.sharded:
                become_sharded(parameter, self._runs[index])
            else:
                parameter.data = self._shards[index]
            _homes[parameter] = weakref.ref(self), index
            note_wrapped(parameter, groups)
        _flats.add(self)

    def own_part(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.narrow(0, self.groups.shard_index * self.chunk_size, self.chunk_size)

    def split(self, chunk: torch.Tensor) -> Sequence[torch.Tensor]:
        """The shards in a chunk, as views."""
        if self.sharded:
            return chunk.split_with_sizes(self._local_sizes)[1::2]
        return [place.within(chunk) for place in self.places]

    def shard(self, index: int) -> torch.Tensor:
        """This rank's part of a parameter: flat if it is sharded, and else in its own shape."""
        parameter = self.parameters[index]
        return parameter._run.shard if isinstance(parameter, FSDPTensor) else parameter.data

    def grad_shard(self, index: int) -> torch.Tensor | None:
        """This rank's part of a parameter's gradient, shaped like `shard()`, in its memory."""
        parameter = self.parameters[index]
        if parameter.grad is None:
            return None
        grad = settled(parameter.grad)
        if not self.sharded:
            return grad.detach()
        run = whole_run(grad)
        if run is None or not run.has_cut(self.cuts[index]):  # the program has assigned another
            self.set_grad(index, torch.empty_like(self.shard(index)))
            parameter.grad.copy_(grad.detach())
            if type(grad) is torch.Tensor:
                self.watch_grad(index, grad)
            return self.grad_shard(index)
        run.require_current()
        return run.shard

    def watch_grad(self, index: int, copy: torch.Tensor) -> None:
        if run := whole_run(self.parameters[index].grad):
            run.watch(copy)

    def set_grad(self, index: int, shard: torch.Tensor, *, is_blank: bool = False) -> None:
        if self.sharded:
            run = Run(shard, self.cuts[index], self.gradient_writes, is_blank=is_blank)
            shard = FSDPTensor.of(run, self.places[index].shape)
        self.parameters[index].grad = shard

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
        return self.cuts[index].take(full) if self.sharded else full

    def index_at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def start_gather(
        self, dtype: torch.dtype, call: str = "", *, compares: bool = False
    ) -> _collectives.Pending:
        """`call` names the method that asks for it, if that is not forward or backward.

        The ranks then compare their ledgers first. With `compares` they do so within the gather,
        which costs a copy and no exchange.
        """
        self.writes.copies.require_unwritten(thoroughly=bool(call))
        self._follow_data()
        return self.start_gather_of(self.chunk.to(dtype), call, compares)

    def start_gather_of(
        self, chunk: torch.Tensor, call: str, compares: bool = False
    ) -> _collectives.Pending:
        group = self.groups.shard
        if group is None:
            return _collectives.Pending((), lambda: chunk)
        if call:
            doing = f"gathers {self.unit_name} for {call}"
            step = Step(f"summon {self.serial}", doing, call, routine=False)
        else:
            step = Step(f"gather {self.serial}", f"needs {self.unit_name}")
        # An elementwise write sends nothing, so this is where one that a rank made alone shows.
        step = step.after(self.writes.count + self.gradient_writes.count)
        self.writes.count = self.gradient_writes.count = 0
        if compares or call:
            comparing = step._replace(key=f"{step.key}\t\tscalars")
            if compares:
                return self.cuts[0].start_stack(chunk, comparing)
            self.compare_scalars(comparing)
        return order.start(group, step, lambda: _collectives.all_gather(chunk, group))

    def compare_scalars(self, step: Step) -> None:
        """Raises if the ranks' ledgers differ. Every rank of the shard group calls it."""
        self.cuts[0].stack(self.chunk.new_empty(0, dtype=torch.uint8), step, waits=True)

    def note_load(self, index: int) -> None:
        """A parameter's values are new, so no earlier mismatch of the ledgers concerns it."""
        self._mismatches[index] = self.ledger.mismatches

    @property
    def may_be_mixed(self) -> bool:
        """Whether the ranks' ledgers have differed since some parameter got its values."""
        return min(self._mismatches) != self.ledger.mismatches

    def finish_gather(self, pending: _collectives.Pending) -> torch.Tensor:
        buffer = pending.wait().view(-1)
        if not self.sharded:
            return buffer
        if not is_free_to_read(buffer):
            assert_on_device((buffer[0] == self._tag) & (buffer[-1] == self._tag), SAME_UNITS)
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
        for index in self._strays():
            self.shard(index).copy_(self._shards[index])

    def _strays(self) -> list[int]:
        """The parameters that `parameter.data = ...` has pointed away from the chunk."""
        if self.sharded:
            held: Any = zip(self.parameters, self._shards, strict=True)
            return [index for index, (p, shard) in enumerate(held) if p._run.shard is not shard]
        pairs = enumerate(zip(self.parameters, self._addresses, strict=True))
        return [index for index, (parameter, at) in pairs if parameter.data_ptr() != at]

    def _follow_data(self) -> None:
        """Brings the chunk up to date with what was assigned to `parameter.data`."""
        strays = self._strays()
        for index in strays:
            was, now = (
                (tuple(tensor.shape), tensor.dtype, str(tensor.device))
                for tensor in (self._shards[index], self.shard(index))
            )
            if was != now:
                problem = f"{self.names[index]!r} has changed from {was} to {now}"
                raise RuntimeError(f"{problem}. {MOVE_BEFORE_WRAPPING}")
        if any(index not in self._left for index in strays):
            self._leave_chunk(strays)
        for index in strays:
            self._shards[index].copy_(self.shard(index))

    def _leave_chunk(self, strays: list[int]) -> None:
        """Lets an earlier alias keep its values, as in `backup = p.data; p.data = average`."""
        self._left.update(strays)
        if self.sharded:
            for index in strays:
                if self._runs[index].shard is self._shards[index]:
                    self._runs[index].shard = self._shards[index].clone()
            return
        # Plain aliases cannot be redirected, so all parameters stay behind in the old chunk.
        self.chunk = self.chunk.clone()
        self._shards = self.split(self.chunk)
        self._addresses = [shard.data_ptr() for shard in self._shards]
        self._left.update(range(len(self._shards)))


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
        places.append(Place(shape, strides, offset, (first, last)))
    return size, places
