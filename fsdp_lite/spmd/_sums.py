"""Find the cheapest tensors at which to do a plan's pending sums.

A `Partial` flows from the op that makes it, through linear ops, to ops that need its sum. Putting
the sum off pays where terms meet, and costs where they spread to several tensors. Every path must
be summed somewhere, so the best places are a minimum cut of that flow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import networkx  # type: ignore[import-untyped]

from .._sharding.layout import Layout
from .._sharding.placements import PARTIAL, REPLICATE, Shard
from ._choose import Choice, cost
from ._graph import Node, Var


def earlier_sums(
    choices: Mapping[Node, Choice], made: Mapping[Var, Layout], results: Iterable[Var], axis: int
) -> set[Var]:
    """The tensors that the plan leaves `Partial` along that mesh dim, and had better sum.

    `made` holds the layout that each tensor is computed in.
    """
    terms = {var for var, layout in made.items() if layout.placements[axis] == PARTIAL}
    sources, sinks = set(terms), terms.intersection(results)
    edges: list[tuple[Var, Var]] = []
    for node, choice in choices.items():
        wanted = [(v, c.placements[axis]) for v, c in zip(node.inputs, choice.inputs, strict=True)]
        shards = [
            (made[var].placements[axis], placement)
            for var, placement in wanted
            if isinstance(made[var].placements[axis], Shard) or isinstance(placement, Shard)
        ]
        if not shards:
            sources.difference_update(node.outputs)
        # Letting a term through is not free if another input gives up its split for that.
        is_free = all(isinstance(placement, Shard) for _, placement in shards)
        for var, placement in wanted:
            if var in terms and placement == PARTIAL and is_free:
                edges += [(var, output) for output in node.outputs if output in terms]
            elif var in terms:
                sinks.add(var)
    # Along a chain nothing grows, so its end is as good, and has had any widening cast.
    uses = Counter(var for var, _ in dict.fromkeys(edges))
    forks = {var for var, count in uses.items() if count > 1}
    if not forks and sinks.isdisjoint(uses):
        return set()
    # Edges with no capacity cannot be cut.
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    flow.add_edges_from(("source", (var, "in")) for var in sources)
    flow.add_edges_from(((var, "out"), (output, "in")) for var, output in edges)
    flow.add_edges_from(((var, "out"), "sink") for var in sinks)
    for var in terms:
        price = cost(made[var], made[var].replaced([axis], REPLICATE), var)
        limit = {"capacity": price} if var in forks or var in sinks else {}
        flow.add_edge((var, "in"), (var, "out"), **limit)
    # Of equally cheap cuts this is the one nearest the sink, so every rank finds the same.
    _, (before, after) = networkx.minimum_cut(flow, "source", "sink")
    return {var for var in uses if (var, "in") in before and (var, "out") in after}
