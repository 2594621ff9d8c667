"""Simulated GPUs: gives this process CUDA devices and NCCL that all of torch believes in.

`csrc/` is a `cuda` device for torch's C++, whose kernels are the CPU's, run on the same bytes. It
calls back into this package for every decision. `patches.py` lists the Python names that are
replaced, which are those that would call the driver past that device.
"""

from __future__ import annotations

_installed = False


def install(count: int) -> None:
    """Gives this process, and its forks, `count` GPUs for good.

    Builds the device on first use. Raises BadInput if that fails, or for an unknown torch.
    """
    global _installed
    import torch  # noqa: F401  (first: in a child, its import ends with a call of this function)

    from . import gpus, patches

    if _installed:
        gpus.set_machine_count(count)  # a child that is pytest may ask for another
        return
    patches.apply(count)
    _installed = True


def configure(memory: int, check_races: bool, allow_races_in: tuple[str, ...]) -> None:
    """Sets the options of the next job. `memory` is that of each GPU, in bytes."""
    from . import memory as gpu_memory
    from . import races

    gpu_memory.configure(memory)
    races.configure(check_races, allow_races_in)
