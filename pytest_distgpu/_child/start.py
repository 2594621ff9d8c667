"""Gives a process simulated GPUs, and has the watcher check what it does with them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from .. import _simulate
from .._core import notices, simulation
from .._core.errors import BadInput
from . import inheritance

if TYPE_CHECKING:
    from .connection import Connection

# The test process or rank that this one is, or was forked from. It reports its own skips and races.
_tester = 0
_is_pytest = False


def start() -> None:
    """Makes this process a child. It is called at the end of `import torch`."""
    if simulation.is_launched:
        return
    try:
        if given := simulation.inherited():
            _start(given)
    except BadInput as error:
        # torch would bury any Exception beneath its advice to turn entry points off.
        sys.exit(f"distgpu: {error}")


def _start(given: simulation.Simulation) -> None:
    # torch imports this after its entry points, and would pick CUDA kernels that cannot run here.
    if importlib.util.find_spec("torch._native"):
        importlib.import_module("torch._native")
    equip(given.gpus)
    _simulate.configure(given.memory, given.strict is not False, given.allow_races_in)
    simulation.current = given
    if given.measure:
        from . import usage

        usage.watch_memory()
    if given.directory and _connect() is None:
        raise BadInput(
            "the test or the `distgpu run` that started this process has ended. To run without "
            f"simulated GPUs, unset {simulation.VARIABLE}"
        )


def equip(count: int) -> None:
    """Gives this process `count` GPUs, and readies it and its forks to act as children."""
    _simulate.install(count)
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    from .._simulate import races, unsupported
    from . import joining
    from .messages import Unsupported

    inheritance.install(start)
    joining.install(_connect_for_group)
    unsupported.listeners.append(lambda reason: _tell(Unsupported(reason)))
    races.listeners.append(_tell)


def become_tester(is_pytest: bool) -> None:
    """Says that this process runs a test itself. Its forks are children."""
    global _tester, _is_pytest
    _tester, _is_pytest = os.getpid(), is_pytest
    simulation.is_launched = False


def _connect() -> Connection | None:
    from .._core.messages import Notice
    from . import connection

    def forward(text: str) -> None:
        if connection.current:
            connection.current.send(Notice(text))

    if simulation.is_launched or not simulation.current or not simulation.current.directory:
        return None
    if connection.current is None:
        with contextlib.suppress(OSError):
            connection.connect(simulation.current)
        if os.getpid() != _tester:
            notices.forward_to(forward)
    return connection.current


def _tell(message: object) -> None:
    if os.getpid() != _tester and (watcher := _connect()):
        watcher.send(message)


def _connect_for_group(world_size: int) -> Connection | None:
    """A rank has its supervisor. pytest itself joins a job only to be a peer of its children."""
    if os.getpid() == _tester and not (_is_pytest and world_size > 1):
        return None
    return _connect()
