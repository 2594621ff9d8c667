"""Infer the layout of every value and gradient of a function, then run it on ranks."""

from . import _rules  # noqa: F401  (registers them, before any of the user's)
from ._notation import Rule
from ._program import Program
from ._registry import register_rule
from ._spec import TensorSpec
from ._trace import trace

__all__ = ["Program", "Rule", "TensorSpec", "register_rule", "trace"]
