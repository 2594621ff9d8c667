"""The steps of a planned program, as plain data that can be pickled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from .._sharding.layout import DimsMapping, Layout
from .._sharding.placements import Placement
from .._sharding.plan import Step
from ._graph import instances

Phase = Literal["forward", "backward"]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of the program in one layout."""

    name: str
    dtype: torch.dtype
    layout: Layout
    grad: Value | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.shape)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.layout.placements

    @property
    def dims_mapping(self) -> DimsMapping:
        """Per tensor dim, the mesh dim that splits it: -1 for none, a tuple for several."""
        return self.layout.dims_mapping

    def __repr__(self) -> str:
        return f"Value({self.name}, shape={self.layout.shape}, placements={list(self.placements)})"


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op that each rank runs on its local tensors."""

    target: str  # "aten.sum.dim_IntList": the op itself cannot be pickled
    phase: Phase
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Value | None, ...]
    has_rule: bool
    is_random: bool
    local: Callable[..., Any] | None

    @property
    def name(self) -> str:
        return self.target.split(".")[1]

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The tensor arguments, in the layouts that the op gets them in."""
        return tuple(instances(Value, (self.args, self.kwargs)))

    @property
    def output(self) -> Value:
        if len(self.outputs) != 1 or self.outputs[0] is None:
            raise ValueError(f"{self.name} has {len(self.outputs)} outputs: use .outputs")
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"Op({self.target}, {self.phase}, outputs={list(self.outputs)})"


@dataclass(frozen=True, eq=False)
class Move:
    """One step of a change of layout."""

    step: Step
    phase: Phase
    inputs: tuple[Value]
    outputs: tuple[Value]


@dataclass(frozen=True)
class Collective:
    op: str  # "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "broadcast"
    phase: Phase
    mesh_dims: tuple[int, ...]


@dataclass
class Listing:
    inputs: dict[str, Value] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    steps: list[Op | Move] = field(default_factory=list)
    result: Any = None  # nested as the function's result
    grads: dict[str, Value] = field(default_factory=dict)
