"""The ranks' thread exceptions and unraisable ones, as the warnings that pytest makes of them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable

from .._core.messages import Event, Frame, StrayError
from .._core.stacks import grouped, name_ranks, user_frame, without_addresses

_CATEGORIES = {
    True: "PytestUnhandledThreadExceptionWarning",
    False: "PytestUnraisableExceptionWarning",
}


def warn(events: Iterable[Event]) -> None:
    """Issues one warning for equal errors of all ranks. The caller's filters may make it raise."""
    __tracebackhide__ = True
    strays = [(rank, event) for rank, event in events if isinstance(event, StrayError)]
    for same in grouped(strays, lambda pair: without_addresses(pair[1].title + pair[1].error.text)):
        stray, who = same[0][1], name_ranks({rank for rank, _ in same})
        category = getattr(sys.modules.get("pytest"), _CATEGORIES[stray.in_thread], RuntimeWarning)
        place = user_frame(stray.error.frames) or Frame("<rank>", 0, "")
        # It begins as pytest's own does, for filters that go by the message.
        text = f"{stray.title} on {who}: {stray.error.message}\n\n{stray.error.text}"
        warnings.warn_explicit(text, category, place.file, place.line)
