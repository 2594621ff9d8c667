"""Whether this operating system can run ranks."""

from __future__ import annotations

import importlib.util
import os

from .errors import BadInput


def require_posix() -> None:
    """Raises BadInput on a system, such as Windows, that lacks what ranks are started with."""
    if not hasattr(os, "fork") or importlib.util.find_spec("fcntl") is None:
        raise BadInput(
            "pytest-distgpu cannot start ranks on this system, which lacks fork() or fcntl: "
            "use Linux or macOS, or on Windows, WSL"
        )
