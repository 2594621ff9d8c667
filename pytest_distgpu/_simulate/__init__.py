"""Simulated GPUs: makes this process seem to have CUDA devices and NCCL.

Tensors stay plain CPU tensors, so that autograd, DDP's reducer and gloo work as they are. Only
Python is told "cuda:1". `patches.py` lists all that is replaced in torch.
"""

from __future__ import annotations

from .._core import settings
from . import requirements

options: dict[str, object] = {}


def install(count: int) -> None:
    """Gives this process, and its forks, `count` GPUs. Raises BadInput for an unknown torch."""
    if settings.simulated_gpus:
        return
    requirements.check()
    from . import patches

    patches.apply(count)


def configure(memory: int, check_races: bool, allow_races_in: tuple[str, ...]) -> None:
    """Stores the options of the next job. `memory` is each GPU's, in bytes."""
    options.update(memory=memory, check_races=check_races, allow_races_in=allow_races_in)
