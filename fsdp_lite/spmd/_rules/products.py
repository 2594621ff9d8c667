"""Matrix products. torch traces matmul, linear and einsum, and their backward, as these."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._notation import Rule, Shards, SizeRule
from .._registry import RuleFunction, register_rule
from .terms import ops

_BILINEAR = [(0,), (1,)]
_WITH_BIAS = [(0, 1), (0, 2)]

_RULES = {
    "dot": Rule("k,k->", _BILINEAR),
    "mv": Rule("mk,k->m", _BILINEAR),
    "mm": Rule("mk,kn->mn", _BILINEAR),
    "bmm": Rule("bmk,bkn->bmn", _BILINEAR),
}
_BIASED = {"addmv": "mv", "addmm": "mm", "baddbmm": "bmm"}


def _plain(rule: Rule) -> RuleFunction:
    return lambda *args, **kwargs: rule


def _biased(name: str, product: Rule) -> RuleFunction:
    output = product.equation.partition("->")[2]
    return lambda bias, *args, **kwargs: SizeRule(
        f"{output[len(output) - bias.ndim :]},{product.equation}",
        _WITH_BIAS,
        partial(_add_product, getattr(torch, name)),
    )


def _add_product(
    function: Any, shards: Shards, bias: Tensor, left: Tensor, right: Tensor, **kwargs: Any
) -> Any:
    if not left.shape[-1]:
        # For an empty inner dim torch takes a shortcut, which refuses a float beta for integers
        # and does not always broadcast the bias. A product of zeros takes the usual path.
        left = left.new_zeros(*left.shape[:-1], 1)
        right = right.sum(max(right.ndim - 2, 0), keepdim=True, dtype=right.dtype)
    return function(bias, left, right, **kwargs)


for _name, _rule in _RULES.items():
    register_rule(*ops(_name))(_plain(_rule))
for _name, _product in _BIASED.items():
    register_rule(*ops(_name))(_biased(_name, _RULES[_product]))
