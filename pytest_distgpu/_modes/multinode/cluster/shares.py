"""Which nodes run which ranks: pure functions of a test's needs and the machines."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...._launch.devices.choice import Gpu, Inventory
from .messages import Machine


@dataclass(frozen=True)
class Share:
    node: int
    first_rank: int
    ranks: int
    gpus: int


def pool(machines: Sequence[Machine], world_size: int) -> Inventory:
    """What a test of this size can have. A rank cannot use another machine's GPUs."""
    largest = sorted(machines, key=lambda machine: -len(machine.gpus))[:world_size]
    return Inventory(
        tuple(Gpu(key, key) for machine in largest for key in machine.gpus),
        frozenset.intersection(*(frozenset(machine.backends) for machine in machines)),
        any(machine.asan for machine in machines),
    )


def divide(world_size: int, gpus: int, offers: Sequence[int]) -> list[Share]:
    """`offers` are the nodes' numbers of GPUs, and `gpus` is at most what `pool` gave.

    Ranks on CPU spread over all nodes. Those on GPUs take the fewest, as evenly as they can.
    """
    if gpus:
        nodes = _fewest(gpus, offers)
        # One turn for each GPU, round and round the nodes that have one left.
        turns = [node for turn in range(gpus) for node in nodes if turn < offers[node]][:gpus]
    else:
        turns = list(range(len(offers)))
    ranks = Counter(itertools.islice(itertools.cycle(turns), world_size))
    shares, first = [], 0
    for node in sorted(ranks):
        shares.append(Share(node, first, ranks[node], turns.count(node) if gpus else 0))
        first += ranks[node]
    return shares


def _fewest(gpus: int, offers: Sequence[int]) -> list[int]:
    best_first = sorted(range(len(offers)), key=lambda node: -min(offers[node], gpus))
    totals = itertools.accumulate(offers[node] for node in best_first)
    count = next(count for count, total in enumerate(totals, 1) if total >= gpus)
    return sorted(best_first[:count])
