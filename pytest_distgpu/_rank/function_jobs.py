"""The jobs behind `run()` and `run_script()`."""

from __future__ import annotations

import os
import pickle
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass

from .._core import pickling
from .._core.messages import PhaseDone
from . import errors, group, stray_errors
from .context import Rank


def run_as_call(rank: Rank, action: Callable[[], bytes | None]) -> int:
    """Runs a job that has no setup and no teardown. Returns the rank's exit code."""

    def call() -> bytes | None:
        value = action()
        group.await_gpu()
        return value

    stray_errors.start()
    rank.report(PhaseDone("setup", "passed"))
    rank.report(errors.attempt("call", call))
    rank.report(PhaseDone("teardown", "passed"))
    return 0


@dataclass(frozen=True)
class FunctionJob:
    """Calls the function that `run()` was given."""

    call: bytes  # the function and its arguments
    init: bool
    results: tuple[str, ...]  # a value file for the large parts of each rank's result

    def run(self, rank: Rank) -> int:
        def call() -> bytes:
            function, arguments = pickle.loads(self.call)
            comms = group.open_default() if self.init else group.comms(rank.start)
            result = function(comms, *arguments)
            large = self.results[rank.start.rank]
            return pickling.dumps(
                result, "the result", "Return tensors or plain data.", large=large
            )

        return run_as_call(rank, call)


@dataclass(frozen=True)
class ScriptJob:
    """Runs the file that `run_script()` was given, as `__main__`."""

    path: str
    arguments: tuple[str, ...]

    def run(self, rank: Rank) -> int:
        def call() -> None:
            sys.argv[:] = [self.path, *self.arguments]
            sys.path.insert(0, os.path.dirname(os.path.realpath(self.path)))
            try:
                runpy.run_path(self.path, run_name="__main__")
            except SystemExit as stop:
                if stop.code not in (None, 0):
                    raise

        return run_as_call(rank, call)
