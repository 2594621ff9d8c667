"""The files of a simulated machine: a private directory, with a stand-in for `nvidia-smi`."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from .._core import environment, simulation
from . import outsiders

_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_NVIDIA_SMI = (
    f"import sys; sys.path.append({_PACKAGES!r}); "
    "from pytest_distgpu._commands.nvidia_smi import main; sys.exit(main(sys.argv[1:]))"
)
# It runs in the background, so that tests which count or kill their children do not meet it.
_REMOVER = 'exec 3<&0; { read -r _ <&3 || rm -rf -- "$1"; } &'


@contextlib.contextmanager
def _private_directory() -> Iterator[str]:
    """A new directory. If this process is killed, a shell sees its input end and removes it."""
    # Not a TemporaryDirectory, which the exit of a fork would remove.
    directory = os.path.abspath(tempfile.mkdtemp(prefix="distgpu-sim-"))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVER, "distgpu", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        remover.wait()
        stack.callback(remover.communicate, b"\n")  # returns once the shell has gone
        yield directory


@contextlib.contextmanager
def offered(given: simulation.Simulation) -> Iterator[str]:
    """Within this, new processes find the simulated machine. Yields the directory."""
    names = "PATH", "PYTHONPATH", *simulation.variables(given)
    before = {name: os.environ.get(name) for name in names}
    outer = simulation.current
    try:
        with _private_directory() as directory:
            os.mkdir(f"{directory}/bin")
            command = shlex.join([sys.executable, "-I", "-S", "-c", _NVIDIA_SMI])
            with open(f"{directory}/bin/nvidia-smi", "wb") as script:
                script.write(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
                os.chmod(script.fileno(), 0o700)
            os.environ["PATH"] = os.pathsep.join([f"{directory}/bin", *os.get_exec_path()])
            entries = before["PYTHONPATH"], outsiders.prepare(directory)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
            simulation.pass_on(given)
            yield directory
    finally:
        simulation.current = outer
        environment.set_variables(before)
