"""Passes the simulation on where the environment would not, since no machine loses its GPUs so."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .._core import simulation
from .._simulate import imports


def install(start: Callable[[], None]) -> None:
    """`start` is what a child calls once it has imported torch."""
    # By name, since `import` gives this package a copy of its own.
    popen = importlib.import_module("subprocess").Popen
    popen.__init__ = _adding_variables(popen.__init__)

    def patch_multiprocessing() -> None:
        spawn: Any = sys.modules["multiprocessing.spawn"]
        plain = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**plain(name), "distgpu": _Bequest(start)}

    imports.after_import("multiprocessing.spawn", patch_multiprocessing)


def _adding_variables(plain: Callable[..., None]) -> Callable[..., None]:
    """For an `env=` that was built from nothing, or copied during an earlier test."""

    @functools.wraps(plain)
    def __init__(popen: object, *args: Any, **options: Any) -> None:
        __tracebackhide__ = True
        given = options.get("env")
        items = (os.environ if given is None else given).items()
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in items}
        if simulation.current and env.get(simulation.VARIABLE) != "":
            wanted = simulation.variables(simulation.current)
            if any(env.get(name) != value for name, value in wanted.items()):
                options["env"] = env | wanted
        plain(popen, *args, **options)

    return __init__


class _Bequest:
    """A process of multiprocessing unpickles this first.

    One from a fork server would otherwise have the environment of the test that started the server.
    """

    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start

    def __reduce__(self) -> tuple[Any, ...]:
        is_declined = os.environ.get(simulation.VARIABLE) == ""
        return _inherit, (None if is_declined else simulation.current, self._start)


def _inherit(given: simulation.Simulation | None, start: Callable[[], None]) -> None:
    if given:
        simulation.pass_on(given)
        imports.after_import("torch", start)
