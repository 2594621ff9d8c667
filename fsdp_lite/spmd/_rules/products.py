"""Matrix products. torch traces matmul, linear and einsum, and their backward, as these."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._notation import Rule, Shards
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
    local = _addmv if name == "addmv" else None
    return lambda bias, *args, **kwargs: Rule(
        f"{output[len(output) - bias.ndim :]},{product.equation}", _WITH_BIAS, local
    )


def _addmv(shards: Shards, bias: Tensor, matrix: Tensor, vector: Tensor, **kwargs: Any) -> Tensor:
    # With an empty matrix, torch's result has the shape of the bias.
    return torch.addmv(bias.expand(len(matrix)), matrix, vector, **kwargs)


for _name, _rule in _RULES.items():
    register_rule(*ops(_name))(_plain(_rule))
for _name, _product in _BIASED.items():
    register_rule(*ops(_name))(_biased(_name, _RULES[_product]))
