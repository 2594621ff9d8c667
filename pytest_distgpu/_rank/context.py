"""The rank that this process is, and its line to the supervisor."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from .._check.log_format import LOG_ENDED
from .._core.channel import Channel
from .._core.messages import Notice, PhaseDone, Start
from . import streams

T = TypeVar("T")


class Job(Protocol):
    """What a rank is started to do: a test, a function or a script. It travels as a pickle."""

    def run(self, rank: Rank) -> int:
        """Reports its phases to `rank`, and returns the code that the process is to exit with."""


@dataclass
class Rank:
    """This process as a rank: what it was started with, and its channel to the supervisor."""

    start: Start
    control: Channel
    pid: int
    log: Callable[[str], None]
    keeps_state: bool = False  # set by a job that leaves groups and threads for the next on purpose

    def is_this_process(self) -> bool:
        return os.getpid() == self.pid

    def send(self, message: object) -> None:
        if not self.is_this_process():
            os._exit(1)  # the test forked, and the child ran on into the harness
        self.control.send(message)

    def send_notice(self, text: str) -> None:
        if self.is_this_process():  # a child of the rank must not write to its socket
            self.control.send(Notice(text))

    def ask(self, question: object, kind: type[T]) -> T:
        """Sends a message, and waits for an answer of that kind."""
        self.send(question)
        while not isinstance(answer := self.control.receive(), kind):
            pass  # a late answer to a question that we gave up on
        return answer

    def report(self, done: PhaseDone) -> None:
        if self.is_this_process():
            if done.outcome != "passed":
                with contextlib.suppress(OSError):  # a full disk must not cost us the report
                    self.log(LOG_ENDED)
            streams.flush()
            code = done.error.exit_code if done.error else None
            if code is not None and self.start.must_crash and done.phase == "call":
                os._exit(code)  # this is the death that the test wants, and its peers must see it
        self.send(done)
        if done.phase == "setup" or done.phase == "call":
            streams.mark_phase()


current: Rank | None = None


def require(what: str) -> Rank:
    if current is None:
        raise RuntimeError(
            f"{what} exists only in a rank: mark the test with @pytest.mark.world_size(2), "
            "or give it the with_comms fixture as an argument"
        )
    return current
