"""torch calls `load()` at the end of every `import torch`, as an entry point of `torch.backends`.

It lies outside `pytest_distgpu`, whose import does much, so that an ordinary program pays nothing.
"""

import os


def load() -> None:
    """Gives this process simulated GPUs, if the process that started it has them."""
    if os.environ.get("DISTGPU_SIMULATION"):
        from pytest_distgpu._child.start import start

        start()
