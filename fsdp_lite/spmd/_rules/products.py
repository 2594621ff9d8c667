"""Matrix products. torch traces matmul, linear and einsum, and their backward, as these."""

from __future__ import annotations

from .._notation import Rule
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


def _biased(product: Rule) -> RuleFunction:
    output = product.equation.partition("->")[2]
    return lambda bias, *args, **kwargs: Rule(
        f"{output[len(output) - bias.ndim :]},{product.equation}", _WITH_BIAS
    )


for _name, _rule in _RULES.items():
    register_rule(*ops(_name))(_plain(_rule))
for _name, _product in _BIASED.items():
    register_rule(*ops(_name))(_biased(_RULES[_product]))
