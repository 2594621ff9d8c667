"""Where each of this machine's ranks sits: its rank, its node, and what that node has."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._core import environment
from .._core.environment import NodeLayout
from .devices import inventory


@dataclass(frozen=True)
class Seat:
    """One rank's place among the nodes."""

    layout: NodeLayout  # of its node
    local_rank: int

    @property
    def rank(self) -> int:
        return self.layout.first_rank + self.local_rank

    def torchrun_variables(self, world_size: int) -> dict[str, str]:
        return environment.torchrun_variables(self.local_rank, world_size, self.layout)


def assign(machine: NodeLayout, nodes: Sequence[int]) -> list[Seat]:
    """The seats of a machine's ranks, in order. With `nodes`, it plays nodes of those sizes."""
    firsts = itertools.accumulate(nodes, initial=0)
    layouts = [
        dataclasses.replace(machine, first_rank=first, ranks=ranks, node=node, nodes=len(nodes))
        for node, (ranks, first) in enumerate(zip(nodes, firsts, strict=False))
    ]
    return [Seat(layout, local) for layout in layouts or [machine] for local in range(layout.ranks)]


def equip_node(
    node: NodeLayout, world_size: int, disk: str, leased: Mapping[str, str]
) -> dict[str, str]:
    """Gives a node that is only played a disk and GPUs of its own, as environment variables.

    `disk` is the directory to make. `leased` are the variables that show all of the job's GPUs.
    """
    os.makedirs(disk, 0o700, exist_ok=True)
    variables = {"TMPDIR": disk}
    for name in inventory.showing_only([]).keys() & leased.keys():
        variables[name] = ",".join(share_of(leased[name].split(","), node, world_size))
    return variables


def share_of(gpus: Sequence[str], node: NodeLayout, world_size: int) -> Sequence[str]:
    """A node's GPUs, in proportion to its ranks. Where there are too few, nodes share one."""
    first = node.first_rank * len(gpus) // world_size
    end = (node.first_rank + node.ranks) * len(gpus) // world_size
    return gpus[first : max(end, first + 1)]
