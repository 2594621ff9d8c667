"""Maps a rank's own parameters to the reference's, and back."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import exchange, report
from .compare import Shard, dense, difference, first_names, is_inexact
from .probe import ElementMap, ProbeResult, probe
from .wrappers import Tensors, WrappedModel

__tracebackhide__ = True


@dataclass(frozen=True)
class Layout:
    """Which elements of the reference's parameters this rank's tensors hold."""

    placements: list[ElementMap]
    first_names: Mapping[str, str]
    is_whole: bool  # every rank can read every parameter whole
    is_probed: bool = False

    def shards(self, local: Tensors) -> list[Shard]:
        """Cuts the wrapped model's weights or gradients up by the parameter that they belong to."""
        found: dict[tuple[str, int], Shard] = {}
        for place in self.placements:
            values = local.get(place.local_name)
            key = self.first_names[place.name], id(values)  # a tied tensor has several names
            if values is not None and place.local_index is not None:
                values = dense(values).flatten()[place.local_index]
            held_as = place.local_name if self.is_probed else place.name
            found.setdefault(key, Shard(place.name, values, place.index, held_as))
        return list(found.values())

    def assemble(self, shards: Sequence[Shard], reference: Tensors) -> Tensors:
        """Joins all ranks' shards into whole tensors like the reference's. Collective."""
        if self.is_whole:
            return {self.first_names[shard.name]: shard.values for shard in reversed(shards)}
        wanted = {name: t for name, t in reference.items() if t is not None}
        return {
            name: whole.where(whole.real > -torch.inf, dense(wanted[name]).cpu())
            for name, whole in self._merge(shards, wanted).items()
        }

    def unheld(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns a mask of the elements that no rank holds, by parameter. Collective."""
        present = [
            Shard(place.name, torch.ones(()), place.index, place.local_name)
            for place in self.placements
        ]
        masks = {name: whole.real < 0 for name, whole in self._merge(present, weights).items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def _merge(
        self, shards: Sequence[Shard], like: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Fills tensors with this rank's shards, else another rank's, else minus infinity."""
        shapes = {name: t.shape for name, t in like.items() if is_inexact(t.dtype)}
        dtypes = (like[name].dtype for name in shapes)
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.empty(sum(sizes), dtype=dtype, device="cpu")
        real = (torch.view_as_real(flat) if flat.is_complex() else flat).fill_(-torch.inf)
        parts = dict(zip(shapes, flat.split(sizes), strict=True))

        def write_own() -> None:
            for shard in shards:
                part = parts.get(self.first_names[shard.name])
                if part is not None and shard.values is not None:
                    index = slice(None) if shard.index is None else shard.index
                    part[index] = dense(shard.values).flatten().to(part)

        write_own()
        exchange.keep_maximum(real)
        write_own()  # the reference must step from the very bits that this rank steps from
        return {
            name: (part if like[name].is_complex() else part.real).view(shapes[name])
            for name, part in parts.items()
        }


def wrap(
    model: nn.Module,
    parallelize: Callable[[Any], Any],
    weights: Mapping[str, torch.Tensor],
    *,
    is_data_parallel_only: bool,
) -> tuple[WrappedModel, Layout, list[Shard]]:
    """Parallelizes a copy of `model`, and returns it with its layout and weights. Collective.

    `weights` are the reference's. Raises a ParityError unless each of their elements has a copy.
    A wrapper that is data-parallel only may have parameters of its own, which are not compared.
    """
    names = first_names(model)
    wrapped = WrappedModel(copy.deepcopy(model), parallelize)
    local = wrapped.weights()
    plain = {wrapped.plain_name(local_name): local_name for local_name in local}
    placements = [ElementMap(plain[name], name) for name in names if name in plain]
    misshapen = [
        (place.name, list(getattr(local[place.local_name], "shape", ())))
        for place in placements
        if getattr(local[place.local_name], "shape", None) != weights[names[place.name]].shape
    ]
    readable = not misshapen and all(name in plain for name in weights)
    if readable and not wrapped.has_parity_state:
        readable = not _is_rearranged([local[plain[name]] for name in weights], weights)
        if not is_data_parallel_only:  # any other parameter may be one more copy, as of a tied one
            readable &= {id(local[p.local_name]) for p in placements} == set(
                map(id, local.values())
            )

    if not exchange.on_any_rank(not readable):
        layout = Layout(placements, names, is_whole=True)
        return wrapped, layout, layout.shards(local)
    altered: list[str] = []
    if exchange.on_any_rank(not wrapped.has_parity_state):
        del wrapped, local
        result = probe(model, parallelize)
        # Once more, so that whatever parallelize keeps, such as a pipeline's schedule, belongs to
        # the model that trains.
        wrapped = WrappedModel(copy.deepcopy(model), parallelize)
        local = wrapped.weights()
        _require_copies(result, local)
        layout = Layout(result.placements, names, is_whole=False, is_probed=True)
        altered = result.altered
    else:
        for rank, found in enumerate(exchange.gather(misshapen)):
            for name, shape in found:
                raise report.misshapen(name, rank, shape, list(weights[names[name]].shape))
        layout = Layout(placements, names, is_whole=False)
    shards = layout.shards(local)
    if unheld := layout.unheld(weights):
        # A weight that is stored less one, as some norms do, reads as its neighbour's index.
        altered += [
            shard.local_name
            for shard in shards
            if layout.is_probed
            and difference(shard.values, model.get_parameter(shard.name), 0.0, shard.index)
        ]
        raise report.unheld(unheld, [name for own in exchange.gather(altered) for name in own])
    return wrapped, layout, shards


def _is_rearranged(local: Sequence[Any], weights: Mapping[str, torch.Tensor]) -> bool:
    """The reference's values are all there, but in other places, as in a transposed square."""
    pairs = [
        (dense(own).real.to("cpu", torch.float64), dense(weight).real.to("cpu", torch.float64))
        for own, weight in zip(local, weights.values(), strict=True)
        if not torch.equal(dense(own).to(dense(weight)), dense(weight))
    ]
    sides = [
        torch.cat([tensor.flatten() for tensor in side]).sort().values
        for side in zip(*pairs, strict=True)
    ]
    return bool(sides) and torch.equal(*sides)


def _require_copies(result: ProbeResult, local: Tensors) -> None:
    """Raises if some rank has a parameter whose origin the probe could not tell. Collective."""
    placed = {place.local_name for place in result.placements}
    unknown = [name for name in result.altered if name not in placed]
    unknown += [n for n, s in result.shapes.items() if getattr(local.get(n), "shape", None) != s]
    for rank, found in enumerate(exchange.gather(unknown)):
        if found:
            raise report.not_copies(found, rank)
