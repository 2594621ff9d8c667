"""Helpers for writing equations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

# 64 letters, as a tensor has at most 64 dims.
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZàáâãäåæçèéêë"
LINEAR = [(0,)]


def ops(names: str) -> list[Any]:
    """The ATen ops of those names that this release of torch has."""
    return [getattr(torch.ops.aten, n) for n in names.split() if hasattr(torch.ops.aten, n)]


def wrapped(ndim: int, dims: Iterable[int]) -> set[int]:
    return {dim % max(ndim, 1) for dim in dims}


def term(ndim: int, *, whole: Iterable[int] = (), drop: Iterable[int] = ()) -> str:
    """A letter per dim, but `_` for the dims in `whole` and nothing for those in `drop`."""
    kept, dropped = wrapped(ndim, whole), wrapped(ndim, drop)
    return "".join("_" if d in kept else LETTERS[d] for d in range(ndim) if d not in dropped)
