"""Simulated GPUs: makes this process seem to have CUDA devices and NCCL.

Tensors stay plain CPU tensors, so that autograd, DDP's reducer and gloo work as they are. Only
Python is told "cuda:1". `patches.py` lists all that is replaced in torch.
"""

from __future__ import annotations

from .._core import settings
from . import requirements


def install(count: int) -> None:
    """Gives this process, and its forks, `count` GPUs. Raises BadInput for an unknown torch."""
    if settings.simulated_gpus:
        return
    requirements.check()
    from . import patches

    patches.apply(count)


def uninstall() -> None:
    from . import patches

    patches.undo()
