"""The files of a simulated machine: a private directory, with a stand-in for `nvidia-smi`."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator

from .._core import simulation

_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_NVIDIA_SMI = (
    f"import sys; sys.path.append({_PACKAGES!r}); "
    "from pytest_distgpu._commands.nvidia_smi import main; sys.exit(main(sys.argv[1:]))"
)


@contextlib.contextmanager
def offered(given: simulation.Simulation) -> Iterator[str]:
    """Within this, new processes find the simulated machine. Yields the directory."""
    before = {name: os.environ.get(name) for name in ("PATH", *simulation.variables(given))}
    outer = simulation.current
    directory = os.path.abspath(tempfile.mkdtemp(prefix="distgpu-sim-"))
    try:
        os.mkdir(f"{directory}/bin")
        command = shlex.join([sys.executable, "-I", "-S", "-c", _NVIDIA_SMI])
        with open(f"{directory}/bin/nvidia-smi", "wb") as script:
            script.write(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            os.chmod(script.fileno(), 0o700)
        os.environ["PATH"] = os.pathsep.join([f"{directory}/bin", *os.get_exec_path()])
        simulation.pass_on(given)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        simulation.current = outer
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
