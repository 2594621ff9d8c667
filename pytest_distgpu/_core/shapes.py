"""Checks that a library's private names have the shape that we know."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from .errors import BadInput


def parameters(function: Any) -> list[str]:
    """The names of a function's parameters. What is no function has none."""
    return list(inspect.signature(function).parameters) if callable(function) else []


def unknown_torch(option: str, missing: list[str], instead: str) -> BadInput:
    """The error for an option that needs names which this torch lacks."""
    return BadInput(
        f"{option} does not know torch {sys.modules['torch'].__version__}, which has no "
        f"{', '.join(missing)}. Run without the option, {instead}."
    )
