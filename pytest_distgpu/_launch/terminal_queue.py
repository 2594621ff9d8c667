"""Lends the terminal to the ranks that enter the debugger, one at a time."""

from __future__ import annotations

from collections import deque

from .._core.messages import Terminal, WantTerminal
from .plan import Host, RankSet


class TerminalQueue:
    """The ranks that want the terminal, in the order in which they asked."""

    def __init__(self, ranks: RankSet, host: Host) -> None:
        self._ranks, self._host = ranks, host
        self.quit = False  # the user left the debugger with `q`
        self._queue: deque[int] = deque()  # the first one has it
        self._post_mortem_held = False

    @property
    def is_lent(self) -> bool:
        return bool(self._queue)

    def join(self, rank: int, wish: WantTerminal) -> None:
        if wish.post_mortem and self._post_mortem_held:
            self._ranks.send(rank, Terminal(False))
            return
        self._post_mortem_held |= wish.post_mortem
        self._queue.append(rank)
        if len(self._queue) == 1:
            self._pass_on()

    def leave(self, rank: int) -> bool:
        """Takes `rank` out of the queue, and returns whether it had the terminal."""
        if rank not in self._queue:
            return False
        held = self._queue[0] == rank
        self._queue.remove(rank)
        if held:
            self._host.reclaim_terminal()
            self._pass_on()
        return held

    def _pass_on(self) -> None:
        while self._queue and not self.quit:
            fds = self._host.lend_terminal()
            self._ranks.send(self._queue[0], Terminal(fds is not None), fds or ())
            if fds is not None:
                return
            self._queue.popleft()
        self._queue.clear()
