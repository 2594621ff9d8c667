"""A line of progress on the terminal, which is erased at the end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

# The cursor is saved and put back, and a long line does not wrap, so pytest's own line is kept.
_SHOW = "\x1b7\x1b[?7l {}\x1b[K\x1b[?7h\x1b8"
_ERASE = "\x1b[K"


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a text, or does nothing if no terminal is ours to write on.

    It writes to the terminal itself, since pytest captures stdout and stderr.
    """
    with contextlib.ExitStack() as stack:
        terminal = None
        if "PYTEST_XDIST_WORKER" not in os.environ and os.environ.get("TERM") != "dumb":
            with contextlib.suppress(OSError):
                terminal = os.open("/dev/tty", os.O_WRONLY)
                stack.callback(os.close, terminal)

        def write(text: str) -> None:
            with contextlib.suppress(OSError):
                if terminal is not None and os.tcgetpgrp(terminal) == os.getpgrp():
                    os.write(terminal, text.encode())

        stack.callback(write, _ERASE)
        yield lambda text: write(_SHOW.format(f"assert_resumes: {text}"))
