"""Refuses a torch that lacks the private names which the simulation calls."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from .._core.errors import BadInput
from .._core.shapes import unknown_torch

# Any use of a name in torch's C extension, so that the list cannot fall behind the code.
_PRIVATE_NAME = re.compile(r"\btorch\._C(?:\.\w+)+")


def refusal(missing: list[str]) -> BadInput:
    return unknown_torch("--distgpu-simulate-gpus", missing, "or use torch 2.13 or 2.14")


def exists(path: str) -> bool:
    import torch

    try:
        functools.reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:
        return False
    return True


def check() -> None:
    sources = (file for file in Path(__file__).parent.rglob("*.py") if file.name != "patches.py")
    used = {name for file in sources for name in _PRIVATE_NAME.findall(file.read_text("utf-8"))}
    used.add("torch.AcceleratorError")
    if missing := sorted(name for name in used if not exists(name)):
        raise refusal(missing)
