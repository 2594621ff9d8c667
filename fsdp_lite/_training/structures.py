"""What lies inside a module, and inside its inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import engine

_OPAQUE = (str, bytes, int, float, type, types.NoneType, types.ModuleType, nn.Module)


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Several times quicker than `modules()`, for what each step pays for."""
    modules, seen = [root], {root}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Looks in containers and in the attributes of any other object."""
    seen = {}
    todo = [value]
    while todo:
        item = todo.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, Mapping):
            todo.extend(item.values())
        elif isinstance(item, list | tuple | set | frozenset | deque):
            todo.extend(item)
        else:
            todo.extend(getattr(item, "__dict__", {}).values())
            todo.extend(getattr(item, name, None) for name in getattr(item, "__slots__", ()))


def map_floats(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Changes floating-point tensors. A container in which none changes is not copied."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.is_floating_point() else value
    items: dict[Any, Any]
    if isinstance(value, dict):
        items = value
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    else:
        return value
    mapped = {key: map_floats(change, item) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(mapped.values()))
    result: Any = copy.copy(value)
    put: Any = type(value).__setitem__ if isinstance(value, dict | list) else object.__setattr__
    for key, item in changed.items():
        put(result, key, item)
    return result


def on_backward(output: Any, callback: Callable[[], None], first_node: int, force: bool) -> Any:
    """Arranges for `callback` to run when a backward comes to a forward's output.

    A rank that used no parameter must still join the others' collectives. If its forward made no
    node (none numbered `first_node` or higher) to hang the callback on, the output gets one: if
    it requires a gradient already, or if `force` is set.
    """

    def new_nodes() -> list[Any]:
        # An in-place operation on a view takes the view's own node out of the graph.
        found = (
            t.grad_fn for view in tensors_in(output) for t in (view, view._base) if t is not None
        )
        return [node for node in found if node and engine.node_number(node) >= first_node]

    nodes = new_nodes()
    if not nodes and (force or any(tensor.requires_grad for tensor in tensors_in(output))):
        output = map_floats(lambda t: t + t.new_zeros((), requires_grad=True), output)
        nodes = new_nodes()
    for node in nodes:
        node.register_prehook(lambda _: callback())
    return output
