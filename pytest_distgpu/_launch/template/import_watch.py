"""Watches a step load in a template, and stops it where it would need to be a real rank."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ..._core import environment, torch_private
from ..._core.environment import Read
from ..._core.messages import Hazard, RankReadRule


class _Stop(BaseException):
    """Ends an import that has met a hazard: with a made-up rank, it might wait for peers."""


class ImportWatch:
    """Notes the variables that one step uses, and whether it reads its rank or opens a group."""

    def __init__(self, rule: RankReadRule) -> None:
        self._rule = rule
        self._stopped = False
        self.hazard: Hazard | None = None
        self.variables = environment.RankReads(self._on_read)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stop))
            if "torch.distributed" in sys.modules:
                stack.enter_context(torch_private.instead_of_opening_groups(self._on_group))
            if self._rule == "refuse":
                sys.meta_path.insert(0, self)
                stack.callback(sys.meta_path.remove, self)
            stack.callback(self.variables.start().stop)
            yield

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """Stops at a module that is known to read the rank, which may take seconds to do so."""
        if read := environment.rank_readers.get(name):
            self._on_read(read)

    def _on_read(self, read: Read) -> None:
        if self._rule == "refuse" and read.tells_the_rank:
            self._stop(Hazard(str(read), read.variable))
        if self._rule != "ignore" and not read.tells_the_rank:
            # The import goes on, since it may be about to open a group, which is the better news.
            self.hazard = self.hazard or Hazard(str(read))

    def _on_group(self) -> NoReturn:
        self._stop(Hazard("a process group is opened on import", opener=_importer()))

    def _stop(self, hazard: Hazard) -> NoReturn:
        if not self._stopped:
            self.hazard, self._stopped = hazard, True
        raise _Stop


def _importer() -> str:
    """The name, for the summary, of the innermost module that is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return environment.name_of_code(frame)
    return "a hook of pytest"
