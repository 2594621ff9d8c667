"""Turn what `make_fx` recorded into a Graph."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ._graph import Graph, Node, Var, instances, substitute
from ._spec import TensorSpec

aten = torch.ops.aten

_IDENTITIES = {aten.detach.default, aten.alias.default}
# Ops with no result, which are there to raise.
_CHECKS = {aten._assert_async, aten._linalg_check_errors}
# Random ops that take only the shape of their first argument.
_DRAWS = {
    aten.bernoulli.p,
    aten.normal_functional.default,
    aten.rand_like.default,
    aten.randn_like.default,
    aten.uniform.default,
}


class Returned:
    """The nesting of a function's result, which a flat graph forgets."""

    nested: Any

    def read(self, result: Any) -> list[Tensor]:
        tensors = list(instances(Tensor, result))
        strangers = list(_strangers(result))
        if strangers or not tensors:
            raise TypeError(
                "the function must return a tensor, or tuples, lists or dicts of them, "
                f"not {type(strangers[0] if strangers else result).__name__}"
            )
        self.nested = result
        return tensors


def _strangers(nested: Any) -> Iterator[Any]:
    """The objects that may hide a traced tensor."""
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _strangers(item)
    elif not isinstance(nested, Tensor | int | float | complex | str | None):
        yield nested


def build_graph(
    module: fx.GraphModule, specs: Mapping[str, TensorSpec], returned: Returned
) -> Graph:
    known: dict[fx.Node, Any] = {}
    inputs: list[Var] = []
    constants: dict[Var, Tensor] = {}
    nodes: list[Node] = []
    for item in module.graph.nodes:
        args, kwargs = substitute(fx.Node, known.__getitem__, (item.args, item.kwargs))
        if item.op == "placeholder":
            known[item] = _var(item.meta["val"])
            inputs.append(known[item])
        elif item.op == "get_attr":
            known[item] = constant = operator.attrgetter(item.target)(module)
            if isinstance(constant, Tensor):
                known[item] = _var(constant)
                constants[known[item]] = constant.detach()
        elif item.op == "output":
            flat = iter(instances(Var, args))
        elif item.target is operator.getitem:
            known[item] = args[0][args[1]]
        elif item.target in _IDENTITIES:
            known[item] = args[0]
        elif item.target is aten._conj.default and not isinstance(args[0], Var):
            known[item] = args[0].conjugate()  # backward conjugates plain numbers too
        else:
            if item.target in _DRAWS:
                nodes.append(_empty_like(args[0]))
                args = (*nodes[-1].outputs, *args[1:])
            known[item] = made = substitute(Tensor, _var, item.meta.get("val"))
            slots = made if isinstance(made, list | tuple) else [made]
            outputs = tuple(slot if isinstance(slot, Var) else None for slot in slots)
            if kwargs.get("dtype") is None and "device" in kwargs and outputs[0]:
                # The default dtype may be another by the time it runs.
                kwargs["dtype"] = outputs[0].meta.dtype
            nodes.append(Node(item.target, _with_defaults(item.target, args), kwargs, outputs))

    result = substitute(Tensor, lambda _: next(flat), returned.nested)
    named = dict(zip(specs, inputs, strict=True))
    # A detached input is the same Var, and the function may ask for its gradient.
    frozen = {var for name, var in named.items() if not specs[name].requires_grad}
    grads: dict[Var, Var] = {}
    for var, grad in zip(flat, flat, strict=True):
        if var not in frozen:
            grads.setdefault(var, grad)  # inputs come first, and win over their aliases
    results = list(instances(Var, result))
    forward = _needed(nodes, results)
    # An unused draw still moves the generator.
    effects = {node for node in nodes if node.is_random or node.op.overloadpacket in _CHECKS}
    live = _needed(nodes, results + [grads[var] for var in inputs if var in grads], effects)
    turn = live.index(forward[-1]) + 1 if forward else 0
    if not grads:
        turn = len(live)
    return Graph(named, constants, live[:turn], live[turn:], result, grads)


def _var(tensor: Tensor) -> Var:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = torch.empty(length, dtype=tensor.dtype, device="meta")
    return Var(storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))


def _empty_like(var: Var) -> Node:
    meta = torch.empty_like(var.meta)
    options = {"dtype": meta.dtype, "device": torch.device("cpu")}
    return Node(aten.empty_strided.default, (var.shape, meta.stride()), options, (Var(meta),))


def _with_defaults(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    rest = [formal for formal in op._schema.arguments[len(args) :] if not formal.kwarg_only]
    return (*args, *(formal.default_value for formal in rest))


def _needed(nodes: list[Node], roots: list[Var], effects: Container[Node] = ()) -> list[Node]:
    wanted, kept = set(roots), []
    for node in reversed(nodes):
        if node in effects or not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]
