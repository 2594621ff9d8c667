"""Which function gives the rule of which op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._graph import Node, Var, substitute
from ._notation import Rule

RuleFunction = Callable[..., Rule | str | None]
F = TypeVar("F", bound=RuleFunction)

_rules: dict[Any, RuleFunction] = {}


def register_rule(*ops: Any) -> Callable[[F], F]:
    """Decorate the function that gives the rule of those ops, replacing any earlier one.

    An op is `torch.ops.aten.cumsum`, or one overload of it. The function gets the op's
    arguments, with meta tensors of the whole shapes. It returns a `Rule`, just its equation, or
    None if it has no rule for them.
    """
    if not ops:
        raise TypeError("register_rule needs at least one op, such as torch.ops.aten.cumsum")
    overloads = []
    for op in ops:
        if hasattr(op, "overloadpacket"):
            overloads.append(op)
        elif hasattr(op, "overloads"):
            overloads += [getattr(op, name) for name in op.overloads()]
        else:
            raise TypeError(
                "register_rule takes ops from torch.ops, as in "
                f"@register_rule(torch.ops.aten.cumsum), not {op!r}"
            )

    def register(function: F) -> F:
        _rules.update(dict.fromkeys(overloads, function))
        return function

    return register


def find_rule(node: Node) -> Rule | None:
    function = _rules.get(node.op)
    if function is None:
        if torch.Tag.pointwise not in node.op.tags:
            return None
        return Rule(broadcasting(len(node.inputs), len(node.outputs)))
    args, kwargs = substitute(Var, lambda var: var.meta, (node.args, node.kwargs))
    rule = function(*args, **kwargs)
    if not isinstance(rule, Rule | str | None):
        raise TypeError(f"the rule of {node.op} must return a Rule, a string or None, not {rule!r}")
    return Rule(rule) if isinstance(rule, str) else rule


def broadcasting(inputs: int, outputs: int = 1) -> str:
    return f"{','.join(['...'] * inputs)}->{','.join(['...'] * outputs)}"
