"""Applies `--distgpu-timeout` to torch's `MultiThreadedTestCase`, whose ranks are threads.

They stay in the pytest process. torch's `_join_threads` gives each a fixed five minutes, and one
that is still running after that keeps the interpreter from exiting.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from ..._core import stacks
from ..._core.clock import clock
from ..._core.messages import Frame
from ..._core.torch_private import SUITE_MODULE
from ..._rank import loading

_WAKING = 1.0  # seconds for the threads that wait in a collective to leave it


@contextlib.contextmanager
def limited(cls: type | None, seconds: float) -> Iterator[None]:
    """Runs a test of `cls` under that time limit, if its ranks are threads."""
    module: Any = sys.modules.get(SUITE_MODULE)
    base: Any = getattr(module, "MultiThreadedTestCase", None)
    if base is None or cls is None or not issubclass(cls, base):
        yield
        return
    plain = base._join_threads.__func__

    def join(kind: type, threads: Sequence[threading.Thread], test: object) -> None:
        __tracebackhide__ = True
        _wait(threads, seconds)
        hung = _stacks(threads)
        if not hung:
            plain(kind, threads, test)
            return
        module.ProcessLocalGroup.exception_handle(None)
        _wait(threads, _WAKING)
        with contextlib.suppress(Exception):  # it is called only to clean up
            plain(kind, [], test)
        pytest.fail(f"timed out after {seconds:g} s\n" + "\n".join(hung), pytrace=False)

    with pytest.MonkeyPatch.context() as patch, loading.daemon_threads():
        patch.setattr(base, "_join_threads", classmethod(join))
        yield


def _wait(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = clock() + min(seconds, threading.TIMEOUT_MAX)
    for thread in threads:
        thread.join(max(deadline - clock(), 0))


def _stacks(threads: Sequence[threading.Thread]) -> list[str]:
    """Where each rank stands whose thread has not ended."""
    tops, texts = sys._current_frames(), []
    for rank, thread in enumerate(threads):
        if thread.is_alive() and (top := tops.get(thread.ident or 0)):
            frames = [
                Frame(f.filename, f.lineno or 0, f.name) for f in traceback.extract_stack(top)
            ]
            texts.append(f"rank {rank} still running{stacks.at(frames)}:")
            texts.append(stacks.format_stack(frames))
    return texts
