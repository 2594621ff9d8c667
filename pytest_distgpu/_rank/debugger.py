"""Lends the supervisor's terminal to pdb, for one prompt of one rank at a time."""

from __future__ import annotations

import contextlib
import io
import os
import pdb
import sys
from collections.abc import Iterator
from typing import Any

from .._core.messages import LeftTerminal, Terminal, WantTerminal
from . import context, streams

_interaction = pdb.Pdb.interaction
_holding = False
_quit = False


def install() -> None:
    pdb.Pdb.interaction = _interact  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def terminal(post_mortem: bool = False) -> Iterator[bool]:
    """Yields whether this rank has the terminal."""
    global _holding
    rank = context.require("the debugger")
    if _holding or not rank.ask(WantTerminal(post_mortem), Terminal).granted:
        yield _holding
        return
    stdin, stdout = rank.control.take_fds(2)
    old_streams = sys.stdin, sys.stdout
    try:
        with streams.redirected({0: stdin, 1: stdout, 2: stdout}):
            # Unbuffered, so that we do not take lines that are typed ahead for another rank.
            sys.stdin = _Lines(io.FileIO(0, closefd=False))
            sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
            _holding = True
            yield True
    finally:
        _holding = False
        sys.stdin, sys.stdout = old_streams
        os.close(stdin)
        os.close(stdout)
        rank.send(LeftTerminal(_quit))


class _Lines(io.TextIOWrapper):
    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        raw: Any = self.buffer
        return str(raw.readline(size), errors="replace")


def _interact(debugger: pdb.Pdb, *args: Any, **kwargs: Any) -> None:
    # The terminal goes back after every step: a step into a collective needs the other ranks,
    # which may be waiting for it at their own breakpoints.
    global _quit
    with terminal() as granted:
        if not granted:
            debugger.set_continue()
            raise RuntimeError(
                "the debugger needs pytest's terminal, which an xdist worker or another node "
                "does not have: run this test without -n, on one machine. Inside run(), pass -s too"
            )
        debugger.prompt = f"(Pdb rank {context.require('the debugger').start.rank}) "
        debugger.stdin, debugger.stdout = sys.stdin, sys.stdout
        try:
            _interaction(debugger, *args, **kwargs)
        finally:
            _quit = bool(getattr(debugger, "quitting", False))
