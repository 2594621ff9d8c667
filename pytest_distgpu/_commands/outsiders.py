"""Learns of *outsiders*: processes that import torch in a Python without pytest-distgpu.

They have no GPUs, and many programs then run on the CPU and succeed. torch also finds entry points
on PYTHONPATH, so a tiny package there reaches them.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from .._core import simulation

_NAME = "_distgpu_outsider"
_METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: distgpu-outsider\nVersion: 0\n",
    "entry_points.txt": f"[torch.backends]\ndistgpu-outsider = {_NAME}:load\n",
}


def prepare(directory: str) -> str:
    """Writes the package into the machine's directory. Returns the entry for PYTHONPATH."""
    site = f"{directory}/site"
    os.mkdir(f"{directory}/outsiders")
    os.makedirs(info := f"{site}/distgpu_outsider-0.dist-info")
    for name, text in _METADATA.items():
        with open(f"{info}/{name}", "w", encoding="utf-8") as file:
            file.write(text)
    shutil.copyfile(f"{os.path.dirname(__file__)}/outsider_hook.py", f"{site}/{_NAME}.py")
    return site


def take(directory: str) -> list[str]:
    """A reason to skip for each outsider since the last call."""
    reasons = []
    with contextlib.suppress(FileNotFoundError):  # a test has emptied the temporary directory
        for name in os.listdir(links := f"{directory}/outsiders"):
            reasons.append(
                f"{os.readlink(f'{links}/{name}')} imported torch and had no simulated GPUs: "
                f"install pytest-distgpu for that Python, or set {simulation.VARIABLE} to an "
                "empty value for a program that needs no GPU"
            )
            os.unlink(f"{links}/{name}")
    return reasons
