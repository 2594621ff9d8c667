"""Pick the cheapest layouts that an op's rule allows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._sharding.layout import Layout
from .._sharding.placements import PARTIAL, REPLICATE, Partial, ProcessMesh, Shard
from .._sharding.plan import Kind, plan
from ._graph import Node, Var
from ._notation import Way, cuts_agree

# What one collective costs however small it is, in bytes' worth of time.
_LATENCY = 4096

# The layouts in which each tensor is at hand. The first is the one it was computed in.
Held = Mapping[Var, Sequence[Layout]]


@dataclass(frozen=True)
class Choice:
    inputs: list[Layout]
    outputs: list[Layout | None]


def cost(source: Layout, target: Layout, var: Var) -> int:
    # A reduce-scatter is priced as an all-reduce, since what it splits is usually gathered later.
    return sum(
        _LATENCY
        + round(step.traffic * (1 + (step.kind is Kind.REDUCE_SCATTER))) * var.meta.element_size()
        for step in plan(source, target)
        if step.kind is not Kind.LOCAL
    )


def nearest(layouts: Sequence[Layout], target: Layout, var: Var) -> Layout:
    return min(layouts, key=lambda layout: (cost(layout, target, var), layout != target))


def choose(
    node: Node, ways: list[Way], mesh: ProcessMesh, held: Held, wishes: Mapping[Var, Layout]
) -> Choice:
    """Greedy: no collective now if that is possible, else the fewest bytes now and owed later.

    `wishes` holds the layout that each gradient should end up in.
    """
    inputs = node.inputs

    def rank(combination: tuple[Way, ...]) -> tuple[bool, int, int, int]:
        choice = _layouts(node, combination, mesh)
        now = owed = astray = changes = 0
        for var, layout in zip(inputs, choice.inputs, strict=True):
            source = nearest(held[var], layout, var)
            now += cost(source, layout, var)
            for old, new in zip(source.placements, layout.placements, strict=True):
                changes += (old != new) * (1 if new == REPLICATE else 2)
            if any(isinstance(source.placements[a], Shard) for a in layout.mesh_dims(Partial)):
                # Padding a shard with zeros is free, but turns a gather into an all-reduce.
                now += cost(source, source.replicated(), var)
        for output, made in zip(node.outputs, choice.outputs, strict=True):
            if output and made:
                wish = wishes.get(output)
                owed += cost(made, wish or made.summed(), output)
                if wish:
                    astray += sum(
                        a != b for a, b in zip(made.placements, wish.placements, strict=True)
                    )
        grows = any(_grows(node, way, axis, held) for axis, way in enumerate(combination))
        return bool(now) or grows, now + owed, astray, changes

    return _layouts(node, min(_combinations(node, ways, mesh, held), key=rank), mesh)


def _combinations(
    node: Node, ways: list[Way], mesh: ProcessMesh, held: Held
) -> Iterator[tuple[Way, ...]]:
    per_axis = [
        [
            way
            for way in ways
            if _is_sound(node, way) and (not way.passes or _terms(node, way, axis, held))
        ]
        for axis in range(mesh.ndim)
    ]
    for combination in itertools.product(*per_axis):
        if all(
            cuts_agree(
                way.sizes,
                [n for n, w in zip(mesh.shape, combination, strict=True) if w.letter == way.letter],
            )
            for way in combination
        ):
            yield combination


def _is_sound(node: Node, way: Way) -> bool:
    """Rounding each term is not rounding their sum, and booleans do not add."""
    results = [var.meta.dtype for var in node.outputs if var]
    for var, placement in zip(node.inputs, way.inputs, strict=True):
        dtype = var.meta.dtype
        inexact = dtype.is_floating_point or dtype.is_complex
        keeps = all(
            result == dtype or (inexact and torch.promote_types(dtype, result) == result)
            for result in results
        )
        if placement == PARTIAL and (dtype == torch.bool or not keeps):
            return False
    return True


def _terms(node: Node, way: Way, axis: int, held: Held) -> list[Var]:
    """The inputs whose pending sum along that mesh dim the way would put off."""
    inputs = node.inputs
    return [inputs[i] for i in way.passes if held[inputs[i]][0].placements[axis] == PARTIAL]


def _grows(node: Node, way: Way, axis: int, held: Held) -> bool:
    if not way.passes:
        return False
    before = sum(math.prod(var.shape) for var in _terms(node, way, axis, held))
    return sum(math.prod(var.shape) for var in node.outputs if var) > before


def _layouts(node: Node, combination: tuple[Way, ...], mesh: ProcessMesh) -> Choice:
    return Choice(
        [
            Layout(mesh, tuple(way.inputs[index] for way in combination), var.shape)
            for index, var in enumerate(node.inputs)
        ],
        [
            Layout(mesh, tuple(way.outputs[index] for way in combination), var.shape)
            if var
            else None
            for index, var in enumerate(node.outputs)
        ],
    )
