"""Pick the cheapest layouts that an op's rule allows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._sharding.layout import Layout
from .._sharding.placements import PARTIAL, REPLICATE, Partial, ProcessMesh, Shard
from .._sharding.plan import Kind, Step
from ._graph import Node, Var
from ._strided import plan_moves
from ._ways import Way, combine

# What one collective costs however small it is, in bytes' worth of time.
_LATENCY = 4096

# The layouts in which each tensor is at hand. The first is the one it was computed in.
Held = Mapping[Var, Sequence[Layout]]
# Tensors, each with a mesh dim along which no op may put off its sum.
Sums = Container[tuple[Var, int]]


@dataclass(frozen=True)
class Choice:
    inputs: list[Layout]
    outputs: list[Layout | None]


def step_cost(step: Step, dtype: torch.dtype) -> int:
    if step.kind is Kind.LOCAL:
        return 0
    # Scattering a sum is priced as an all-reduce, since what it splits is usually gathered later.
    adds = set(step.source.mesh_dims(Partial)) - set(step.target.mesh_dims(Partial))
    scatters = bool(adds) and step.kind is not Kind.ALL_REDUCE
    return _LATENCY + round(step.traffic * (1 + scatters)) * dtype.itemsize


def cost(source: Layout, target: Layout, var: Var) -> int:
    return sum(step_cost(step, var.meta.dtype) for step, _ in plan_moves(source, target))


def nearest(layouts: Sequence[Layout], target: Layout, var: Var) -> Layout:
    return min(layouts, key=lambda layout: (cost(layout, target, var), layout != target))


def choose(
    node: Node,
    ways: list[Way],
    mesh: ProcessMesh,
    held: Held,
    wishes: Mapping[Var, Layout],
    sums: Sums,
) -> Choice:
    """Greedy: no collective now if that is possible, else the fewest bytes now and owed later.

    `wishes` holds the layout that each gradient should end up in.
    """
    inputs = node.inputs
    # A split along these would be new. It makes a sum smaller, but must be gathered after that.
    unsplit = set(range(mesh.ndim)).difference(
        *(layout.mesh_dims(Shard) for var in inputs for layout in held[var])
    )

    def rank(option: tuple[tuple[Way, ...], Choice]) -> tuple[bool, int, int, int]:
        combination, choice = option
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
                owed += cost(made, wish or made.summed().replaced(unsplit, REPLICATE), output)
                if wish:
                    astray += sum(
                        a != b for a, b in zip(made.placements, wish.placements, strict=True)
                    )
        grows = any(_grows(node, way, axis, held) for axis, way in enumerate(combination))
        return bool(now) or grows, now + owed, astray, changes

    return min(_options(node, ways, mesh, held, sums), key=rank)[1]


def _options(
    node: Node, ways: list[Way], mesh: ProcessMesh, held: Held, sums: Sums
) -> Iterator[tuple[tuple[Way, ...], Choice]]:
    """Each combination of one way per mesh dim, with the layouts that it means."""
    inputs = node.inputs
    sound = [way for way in ways if _is_sound(node, way)]
    per_axis = [
        [
            way
            for way in sound
            if not way.passes or any((v, axis) not in sums for v in _terms(node, way, axis, held))
        ]
        for axis in range(mesh.ndim)
    ]
    for combination in itertools.product(*per_axis):
        placements = combine(combination, mesh.shape)
        if placements is not None:
            rows = iter(placements)
            taken = [Layout(mesh, next(rows), var.shape) for var in inputs]
            made = [
                Layout(mesh, row, var.shape) if var else None
                for var, row in zip(node.outputs, rows, strict=True)
            ]
            yield combination, Choice(taken, made)


def _is_sound(node: Node, way: Way) -> bool:
    """Rounding each term is not rounding their sum, and booleans do not add."""
    results = [var.meta.dtype for var in node.outputs if var]
    for var, placement in zip(node.inputs, way.slots, strict=False):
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
