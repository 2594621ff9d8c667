"""An exception in a rank, as plain data."""

from __future__ import annotations

import re
import traceback
import unittest
from collections.abc import Callable, Iterator

from .._core.clock import clock
from .._core.errors import PeerFailed
from .._core.messages import Error, Frame, Phase, PhaseDone
from .._core.stacks import is_harness
from .._verdict.stranded import says_peer_left

_MESSAGE_LIMIT = 4000


def printable(text: str) -> str:
    # xdist and XML writers fail on lone surrogates.
    return text.encode("utf-8", "replace").decode()


def describe(error: BaseException, text: str | None = None, message: str | None = None) -> Error:
    kind = type(error)
    frames = tuple(
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    if message is None:
        words = _words(error)
        message = f"{kind.__name__}: {words}" if words else kind.__name__
    if text is None:
        start = error.__traceback__
        while start and is_harness(start.tb_frame.f_code.co_filename):
            start = start.tb_next
        text = "".join(traceback.format_exception(kind, error, start)).rstrip()
    message = re.sub(r"\x1b\[[0-9;]*m", "", message)[:_MESSAGE_LIMIT]
    return Error(
        kind.__module__,
        kind.__qualname__,
        printable(message),
        printable(text),
        frames[-200:],
        stranded=is_stranded(error),
        exit_code=exit_code(error) if isinstance(error, SystemExit) else None,
    )


def exit_code(stop: SystemExit) -> int:
    """The code that an interpreter would exit with."""
    return stop.code % 256 if isinstance(stop.code, int) else int(stop.code is not None)


def is_stranded(error: BaseException) -> bool:
    """Whether the first thing that went wrong was a peer's leaving."""
    first = list(_chain(error))[-1]
    return isinstance(first, PeerFailed) or (
        isinstance(first, RuntimeError) and says_peer_left(_words(first))
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _words(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<its __str__ raised>"


def outcome_of(phase: Phase, error: BaseException, duration: float = 0.0) -> PhaseDone:
    # pytest may not be imported, so its Skipped is known by name.
    skipped = type(error).__name__ == "Skipped" and hasattr(error, "allow_module_level")
    if skipped or isinstance(error, unittest.SkipTest):
        return PhaseDone(phase, "skipped", duration, reason=printable(_words(error)))
    return PhaseDone(phase, "failed", duration, describe(error))


def attempt(phase: Phase, action: Callable[[], bytes | None]) -> PhaseDone:
    began = clock()
    try:
        value = action()
    except BaseException as error:
        return outcome_of(phase, error, clock() - began)
    return PhaseDone(phase, "passed", clock() - began, value=value)
