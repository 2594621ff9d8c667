"""The entry point that tells of an outsider. It runs in any Python, so it imports none of ours."""

import contextlib
import json
import os
import sys
from importlib import metadata


def load() -> None:
    """Leaves a link to this Python for the watcher, if it cannot have the simulated GPUs."""
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):  # nobody watches
        directory = json.loads(os.environ["DISTGPU_SIMULATION"])["directory"]
        ours = metadata.distributions(name="pytest-distgpu")
        groups = {entry.group for package in ours for entry in package.entry_points}
        if directory and "torch.backends" not in groups:
            os.symlink(sys.executable, f"{directory}/outsiders/{os.urandom(8).hex()}")
