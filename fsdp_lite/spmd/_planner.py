"""Give every tensor of a graph a layout, and put in the moves between layouts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from .._sharding.layout import Layout
from .._sharding.placements import REPLICATE, ProcessMesh
from ._choose import Choice, choose, cost, nearest, step_cost
from ._graph import Graph, Node, Var, instances, substitute
from ._listing import Listing, Move, Op, Phase, Value
from ._registry import find_rule
from ._strided import plan_moves, strided_shards, unstrided
from ._sums import earlier_sums
from ._ways import replicated, ways


def plan_graph(graph: Graph, mesh: ProcessMesh, layouts: Mapping[str, Layout]) -> Listing:
    """Plan op by op, then again with sums done earlier for as long as that makes it cheaper."""
    grads = [graph.grads[var] for var in graph.inputs.values() if var in graph.grads]
    results = [*instances(Var, graph.result), *grads]
    best = _Planner(mesh, frozenset()).plan(graph, layouts)
    for axis in range(mesh.ndim):
        while True:
            made = {var: held[0] for var, held in best.held.items()}
            sums = best.sums | {(v, axis) for v in earlier_sums(best.choices, made, results, axis)}
            other = best if sums == best.sums else _Planner(mesh, sums).plan(graph, layouts)
            if other.cost >= best.cost:
                break
            best = other
    return best.listing


class _Planner:
    """One pass over a graph."""

    def __init__(self, mesh: ProcessMesh, sums: frozenset[tuple[Var, int]]) -> None:
        self.mesh = mesh
        self.sums = sums
        self.phase: Phase = "forward"
        self.listing = Listing()
        self.cost = 0
        self.choices: dict[Node, Choice] = {}
        self.held: dict[Var, list[Layout]] = {}
        self.values: dict[tuple[Var, Layout], Value] = {}
        self.wishes: dict[Var, Layout] = {}
        self._numbers = itertools.count()

    def plan(self, graph: Graph, layouts: Mapping[str, Layout]) -> _Planner:
        listing = self.listing
        for name, var in graph.inputs.items():
            listing.inputs[name] = self.hold(var, layouts[name], name)
        for var, tensor in graph.constants.items():
            layout = Layout(self.mesh, (REPLICATE,) * self.mesh.ndim, var.shape)
            listing.constants[self.hold(var, layout)] = tensor
        for node in graph.forward:
            self.add(node)
        listing.result = substitute(Var, self.finish, graph.result)

        self.phase = "backward"
        # One tensor can be the gradient of several. It is made for the last of them.
        for var, layouts_held in self.held.items():
            if var in graph.grads:
                self.wishes[graph.grads[var]] = layouts_held[0].summed()
        for node in graph.backward:
            self.add(node)
        grads = {var: self.first(grad) for var, grad in graph.grads.items() if grad in self.held}
        for name, var in graph.inputs.items():
            if var in graph.grads:
                grads[var] = self.fetch(graph.grads[var], layouts[name].summed())
                listing.grads[name] = grads[var]
        for (var, _), value in self.values.items():
            value.grad = grads.get(var)
        return self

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
        for step, reached in plan_moves(value.layout, layout):
            moved = self.values.get((var, reached))
            if moved is None:
                moved = self.hold(var, reached)
                self.cost += step_cost(step, moved.dtype)
                self.listing.steps.append(Move(step, self.phase, (value,), (moved,)))
            value = moved
        return value

    def finish(self, var: Var) -> Value:
        """The tensor in a layout that can be handed to the caller."""
        made = self.held[var][0]
        return self.fetch(var, min(unstrided(made.summed()), key=lambda to: cost(made, to, var)))

    def add(self, node: Node) -> None:
        # Replicas of a random tensor are equal only if one rank draws for all.
        rule = None if node.is_random else find_rule(node)
        options = [replicated(len(node.inputs) + len(node.outputs))]
        if rule:
            shapes = [var.shape if var else None for var in node.outputs]
            strided = [strided_shards(self.held[var]) for var in node.inputs] + [
                strided_shards([self.wishes[var]] if var in self.wishes else [])
                for var in node.outputs
            ]
            try:
                options = ways(rule, [var.shape for var in node.inputs], shapes, strided)
            except ValueError as error:
                raise ValueError(
                    f"the rule {rule.equation!r} of {node.op} is wrong: {error}"
                ) from None
        choice = choose(node, options, self.mesh, self.held, self.wishes, self.sums)
        self.choices[node] = choice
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
