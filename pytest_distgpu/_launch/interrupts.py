"""Holds back the first Ctrl-C, so that ranks can tear down as an interrupted test does."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


class Interrupts:
    """Notes a first SIGINT in `seen`. A second one raises KeyboardInterrupt at once."""

    def __init__(self) -> None:
        self.seen = False
        self._held = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Does nothing where Ctrl-C would not raise anyway."""
        plain = sys.modules["signal"].default_int_handler  # not our copy's wrapper of it
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGINT) is not plain:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        self._held = True
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_signal:  # a fixture may set its own
                signal.signal(signal.SIGINT, plain)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For the user's own code, which may never return."""
        self._held = False
        try:
            yield
        finally:
            self._held = True

    def _on_signal(self, number: int, frame: object) -> None:
        if self.seen or not self._held:
            raise KeyboardInterrupt
        self.seen = True
