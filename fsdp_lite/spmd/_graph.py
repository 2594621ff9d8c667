"""A function's forward and backward as plain data, before any layout is chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")

FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def draws(op: Any) -> bool:
    """Whether an op draws random numbers."""
    # Fused attention has the tag for its dropout argument, but refuses any other than zero.
    return torch.Tag.nondeterministic_seeded in op.tags and op is not FUSED_ATTENTION


@dataclass(frozen=True, eq=False)
class Var:
    """A tensor in the graph. Nothing changes it in place."""

    meta: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)


@dataclass(frozen=True, eq=False)
class Node:
    op: Any  # an overload, such as torch.ops.aten.add.Tensor
    args: tuple[Any, ...]  # every positional argument, with a Var for each tensor
    kwargs: dict[str, Any]
    outputs: tuple[Var | None, ...]

    @property
    def inputs(self) -> list[Var]:
        return list(instances(Var, (self.args, self.kwargs)))

    @property
    def is_random(self) -> bool:
        return draws(self.op)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Var]
    constants: dict[Var, torch.Tensor]
    forward: list[Node]
    backward: list[Node]
    result: Any  # what the function returns, with a Var for each tensor
    grads: dict[Var, Var]  # of inputs and of forward values


def instances(kind: type[T], nested: Any) -> Iterator[T]:
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from instances(kind, item)


def substitute(kind: type[T], replace: Callable[[T], Any], nested: Any) -> Any:
    """Copy nested lists, tuples and dicts, visiting in the same order as `instances`."""
    if isinstance(nested, kind):
        return replace(nested)
    if isinstance(nested, dict):
        return {key: substitute(kind, replace, item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        items = [substitute(kind, replace, item) for item in nested]
        if isinstance(nested, list):
            return items
        return nested._make(items) if hasattr(nested, "_make") else type(nested)(items)
    return nested
