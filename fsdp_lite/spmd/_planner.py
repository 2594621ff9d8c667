"""Give every tensor of a graph a layout, and put in the moves between layouts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from .._sharding.layout import Layout
from .._sharding.placements import REPLICATE, ProcessMesh
from .._sharding.plan import plan
from . import _rules  # noqa: F401  (registers them)
from ._choose import choose, nearest
from ._graph import Graph, Node, Var, substitute
from ._listing import Listing, Move, Op, Phase, Value
from ._notation import replicated, ways
from ._registry import find_rule


def plan_graph(graph: Graph, mesh: ProcessMesh, layouts: Mapping[str, Layout]) -> Listing:
    planner = _Planner(mesh)
    listing = planner.listing
    for name, var in graph.inputs.items():
        listing.inputs[name] = planner.hold(var, layouts[name], name)
    for var, tensor in graph.constants.items():
        layout = Layout(mesh, (REPLICATE,) * mesh.ndim, var.shape)
        listing.constants[planner.hold(var, layout)] = tensor
    for node in graph.forward:
        planner.add(node)
    listing.result = substitute(Var, planner.finish, graph.result)

    planner.phase = "backward"
    # One tensor can be the gradient of several. It is made for the last of them.
    for var, layouts_held in planner.held.items():
        if var in graph.grads:
            planner.wishes[graph.grads[var]] = layouts_held[0].summed()
    for node in graph.backward:
        planner.add(node)
    grads = {var: planner.first(grad) for var, grad in graph.grads.items() if grad in planner.held}
    for name, var in graph.inputs.items():
        if var in graph.grads:
            listing.grads[name] = grads[var] = planner.fetch(
                graph.grads[var], layouts[name].summed()
            )
    for (var, _), value in planner.values.items():
        value.grad = grads.get(var)
    return listing


class _Planner:
    def __init__(self, mesh: ProcessMesh) -> None:
        self.mesh = mesh
        self.phase: Phase = "forward"
        self.listing = Listing()
        self.held: dict[Var, list[Layout]] = {}
        self.values: dict[tuple[Var, Layout], Value] = {}
        self.wishes: dict[Var, Layout] = {}
        self._numbers = itertools.count()

    def hold(self, var: Var, layout: Layout, name: str | None = None) -> Value:
        value = Value(name or f"%{next(self._numbers)}", var.meta.dtype, layout)
        self.held.setdefault(var, []).append(layout)
        self.values[var, layout] = value
        return value

    def first(self, var: Var) -> Value:
        return self.values[var, self.held[var][0]]

    def fetch(self, var: Var, layout: Layout) -> Value:
        """The tensor in that layout. Each layout is made once, and kept for later uses."""
        value = self.values[var, nearest(self.held[var], layout, var)]
        for step in plan(value.layout, layout):
            moved = self.values.get((var, step.target))
            if moved is None:
                moved = self.hold(var, step.target)
                self.listing.steps.append(Move(step, self.phase, (value,), (moved,)))
            value = moved
        return value

    def finish(self, var: Var) -> Value:
        return self.fetch(var, self.held[var][0].summed())

    def add(self, node: Node) -> None:
        # Replicas of a random tensor are equal only if one rank draws for all.
        rule = None if node.is_random else find_rule(node)
        options = [replicated(len(node.inputs), len(node.outputs))]
        if rule:
            shapes = [var.shape if var else None for var in node.outputs]
            try:
                options = ways(rule, [var.shape for var in node.inputs], shapes)
            except ValueError as error:
                raise ValueError(
                    f"the rule {rule.equation!r} of {node.op} is wrong: {error}"
                ) from None
        choice = choose(node, options, self.mesh, self.held, self.wishes)
        layouts = iter(choice.inputs)
        args, kwargs = substitute(
            Var, lambda var: self.fetch(var, next(layouts)), (node.args, node.kwargs)
        )
        outputs = tuple(
            self.hold(var, layout) if var and layout else None
            for var, layout in zip(node.outputs, choice.outputs, strict=True)
        )
        op = Op(
            target=str(node.op),
            phase=self.phase,
            args=args,
            kwargs=kwargs,
            outputs=outputs,
            has_rule=rule is not None or not node.inputs,
            is_random=node.is_random,
            local=rule.local if rule else None,
        )
        self.listing.steps.append(op)
