"""Watches a step load in a template, for anything that would have gone otherwise in a rank."""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from ..._core import environment, torch_private
from ..._core.environment import Read
from ..._core.messages import Hazard, Prepare
from ..._rank import streams
from . import file_watch


class _Stop(BaseException):
    """Ends an import that has met a hazard: with a made-up rank, it might wait for peers."""


class ImportWatch:
    """Finds the first hazard of one step, and notes which variables the step used."""

    def __init__(self, request: Prepare) -> None:
        self._request = request
        self._before = set(sys.modules)
        self._imported: tuple[str, ...] | None = None
        self._data_files: list[str] = []
        self.hazard: Hazard | None = None
        self.variables = environment.RankReads(self._on_read)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stop))
            if "torch.distributed" in sys.modules:
                stack.enter_context(torch_private.instead_of_opening_groups(self._on_group))
            if self._request.optional:
                stack.enter_context(self._as_part_of_a_job())
                stack.enter_context(file_watch.watching(self._data_files.append, self._on_file))
            if self._request.rank_reads == "refuse":
                sys.meta_path.insert(0, self)
                stack.callback(sys.meta_path.remove, self)
            stack.callback(self.variables.start().stop)
            yield

    @property
    def imported(self) -> tuple[str, ...]:
        """The modules that the step has added, without packages that a hazard cut short."""
        if self._imported is not None:
            return self._imported
        unfinished = {name.partition(".")[0] for name in environment.being_imported()}
        new = (name for name in list(sys.modules) if name not in self._before)
        return tuple(name for name in new if name.partition(".")[0] not in unfinished)

    @property
    def installed(self) -> tuple[str, ...]:
        """Those of the modules that are installed."""
        return tuple(filter(environment.is_installed, self.imported))

    @property
    def own_files(self) -> tuple[str, ...]:
        """The user's files among those modules and what they read, which may be edited."""
        files = filter(os.path.isabs, [*map(environment.file_of, self.imported), *self._data_files])
        return tuple(file for file in files if not environment.is_library(file))

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """Stops at a module that is known to read the rank, which may take seconds to do so."""
        if read := environment.rank_readers.get(name):
            self._on_read(read)

    def _on_read(self, read: Read) -> None:
        if self._request.rank_reads == "refuse" and read.tells_the_rank:
            self._stop(Hazard(str(read), read.variable))
        if self._request.rank_reads != "ignore" and not read.tells_the_rank:
            # The import goes on, since it may be about to open a group, which is the better news.
            self.hazard = self.hazard or Hazard(str(read))

    def _on_group(self) -> NoReturn:
        frame = _importing_frame()
        name = environment.name_of_code(frame) if frame else "a hook of pytest"
        self._stop(Hazard("a process group is opened on import", opener=name))

    def _on_file(self) -> NoReturn:
        self._stop(Hazard("it changes files or uses the working directory on import"))

    def _stop(self, hazard: Hazard) -> NoReturn:
        if self._imported is None:
            self.hazard, self._imported = hazard, self.imported
        raise _Stop

    @contextlib.contextmanager
    def _as_part_of_a_job(self) -> Iterator[None]:
        """In a rank, such an import has a group, a command line, a seed, output and an exit."""

        def on_group_query() -> None:
            frame = _importing_frame()
            if frame and environment.name_of_code(frame) != "torch":
                self._stop(Hazard("it asks for the process group on import"))

        def refuse_own_module(why: str) -> None:
            frame = _importing_frame()
            if frame and not environment.is_library(frame.f_code.co_filename):
                self._stop(Hazard(why))

        def on_register(*args: Any, **kwargs: Any) -> Any:
            if atexit.register is on_register:  # a library may keep this function for later
                refuse_own_module("it registers an exit handler on import")
            return register(*args, **kwargs)

        argv, register, generators = sys.argv, atexit.register, _generator_states()
        sys.argv = _watched_list(argv, lambda: refuse_own_module("it reads sys.argv on import"))
        atexit.register = on_register
        try:
            with torch_private.on_asking_for_the_group(on_group_query), _output_file() as printed:
                yield
                streams.flush()
                traces = os.fstat(printed).st_size or _generator_states() != generators
        finally:
            sys.argv, atexit.register = argv, register
        if traces and self.own_files:
            self.hazard = self.hazard or Hazard("it prints or draws random numbers on import")


def _importing_frame() -> FrameType | None:
    """The top level of the innermost module that is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return frame
    return None


def _generator_states() -> tuple[object, ...]:
    states = [random.getstate(), sys.modules["torch"].get_rng_state().tolist()]
    if numpy_random := sys.modules.get("numpy.random"):
        _, keys, position, *_ = numpy_random.get_state()
        states += [keys.tolist(), position]
    return tuple(states)


def _watched_list(items: list[str], on_use: Any) -> list[str]:
    def watched(name: str) -> Any:
        return lambda *args: on_use() or getattr(list, name)(*args)

    names = ("__contains__", "__getitem__", "__iter__", "__len__")
    made: list[str] = type("list", (list,), {name: watched(name) for name in names})(items)
    return made


@contextlib.contextmanager
def _output_file() -> Iterator[int]:
    """Sends standard output and error to a file, and yields that file's descriptor."""
    streams.flush()
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    try:
        with tempfile.TemporaryFile() as file:
            for fd in saved:
                os.dup2(file.fileno(), fd)
            yield file.fileno()
    finally:
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
