"""Tells the supervisor what a rank had to import, so that later ranks can be spared it."""

from __future__ import annotations

import sys
import time

from .._core import environment
from .._core.messages import Imported

_SLOW = 0.2  # seconds of CPU time


class ImportLog:
    """A finder that finds nothing. It notes the imports of one job, and times the outermost.

    A finder is not told when an import ends, so that is taken to be when its last inner one began.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._slow: set[str] = set()
        self._outermost = ""
        self._began = 0.0

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        self.names.append(name)
        now, outer = time.thread_time(), self._outermost
        # The user's own modules are looked through: only an installed one is worth a hint.
        if not (environment.being_imported([outer]) and environment.is_installed(outer)):
            self._outermost, self._began = name, now
        elif now > self._began + _SLOW:
            self._slow.add(outer)

    def take(self) -> Imported | None:
        """The news since the last call, if there is any."""
        torchs = [name for name in self.names if name.startswith("torch.") and name in sys.modules]
        if environment.being_imported(torchs):  # the rank is stuck there, as a template would be
            torchs = []
        slow, self._slow, self.names = tuple(self._slow), set(), []
        return Imported(tuple(torchs), slow) if torchs or slow else None


log = ImportLog()


def start_logging() -> None:
    """Makes `log` the first finder, in a rank that a template has imported torch for."""
    if "torch" in sys.modules and log not in sys.meta_path:
        sys.meta_path.insert(0, log)
