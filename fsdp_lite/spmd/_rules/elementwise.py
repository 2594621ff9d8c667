"""Elementwise ops and constants. Any op that torch tags as pointwise needs no entry here."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._graph import instances
from .._notation import Rule, Shards, SizeRule
from .._registry import broadcasting, register_rule
from .terms import LINEAR, ops


def _count(*args: Any) -> int:
    return len(list(instances(Tensor, args)))


@register_rule(
    *ops(
        "complex elu_backward empty_like fill floor_divide full_like hardshrink_backward "
        "hardsigmoid_backward hardswish hardswish_backward hardtanh_backward leaky_relu_backward "
        "masked_fill ones_like polar softplus_backward softshrink_backward zero zeros_like"
    )
)
def untagged(*args: Any, **kwargs: Any) -> str:
    return broadcasting(_count(args, kwargs))


@register_rule(*ops("_conj _neg_view _to_copy clone lift_fresh_copy neg"))
def linear_map(x: Tensor, **kwargs: Any) -> Rule:
    return Rule("...->...", LINEAR)


@register_rule(*ops("copy"))
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Rule:
    return Rule("...,...->...", [(0, 1)])


@register_rule(*ops("add rsub sub"))
def add(x: Any, y: Any, *args: Any, **kwargs: Any) -> Rule:
    # A number added to each term would be added once per rank.
    return Rule("...,...->...", [(0, 1)]) if _count(x, y) == 2 else Rule("...->...")


@register_rule(*ops("mul"))
def mul(x: Any, y: Any) -> Rule:
    count = _count(x, y)
    return Rule(broadcasting(count), [(index,) for index in range(count)])


@register_rule(*ops("div"))
def div(x: Any, y: Any, rounding_mode: str | None = None) -> Rule:
    linear = isinstance(x, Tensor) and rounding_mode is None
    return Rule(broadcasting(_count(x, y)), LINEAR if linear else ())


@register_rule(*ops("empty zeros"))
def zeros(size: list[int], **kwargs: Any) -> Rule:
    return SizeRule("->...", local=partial(_constant, 0))


@register_rule(*ops("ones"))
def ones(size: list[int], **kwargs: Any) -> Rule:
    return SizeRule("->...", local=partial(_constant, 1))


def _constant(value: int, shards: Shards, size: list[int], **kwargs: Any) -> Tensor:
    options = {"dtype": kwargs["dtype"], "device": kwargs["device"]}
    return torch.full(shards.outputs[0].sizes, value, **options)


@register_rule(*ops("full"))
def full(size: list[int], value: Any, **kwargs: Any) -> Rule:
    return SizeRule("->...", local=_full)


def _full(shards: Shards, size: list[int], value: Any, **kwargs: Any) -> Tensor:
    return torch.full(shards.outputs[0].sizes, value, **kwargs)
