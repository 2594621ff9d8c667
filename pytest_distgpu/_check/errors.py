"""The errors that the backend has raised in each rank, and the mismatches that they excuse.

A test may provoke an error and catch it. If the call raised on all of its ranks, the error is
*shared*: they go on in step, and only that call is excused. After a *lone* error, one rank may skip
or repeat calls, so nothing that it does from then on is held against it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from .log_format import Entry


class _BackendError(NamedTuple):
    latest: int  # the position of the rank's latest call at that time
    refused: bool  # the call itself raised, and not a wait for it


class Errors:
    """Calls are given by their rank and their position in its log."""

    def __init__(self) -> None:
        self._lone: dict[int, dict[int, _BackendError]] = defaultdict(dict)
        self._shared: dict[int, dict[int, _BackendError]] = defaultdict(dict)
        self.any = False
        # The position of each rank's latest call that was made outside an `except` block.
        self.went_on: dict[int, int] = defaultdict(int)

    @property
    def any_lone(self) -> bool:
        return any(self._lone.values())

    def add(self, rank: int, position: int, latest: int, refused: bool) -> None:
        self.any = True
        if position not in self._shared[rank]:
            self._lone[rank].setdefault(position, _BackendError(latest, refused))

    def share(self, calls: Mapping[int, int]) -> bool:
        """Takes the errors of these calls for shared, if each has a lone one. Says if it has."""
        if not all(position in self._lone[rank] for rank, position in calls.items()):
            return False
        for rank, position in calls.items():
            self._shared[rank][position] = self._lone[rank].pop(position)
        return True

    def excuse(self, entry: Entry, *, caught: bool) -> bool:
        """Whether an error accounts for a call's mismatch. With `caught`, no rank failed."""
        rank, call, position = entry
        if shared := self._shared[rank].get(position):
            return caught or self.went_on[rank] > shared.latest
        if not self._lone[rank]:
            return False
        first = min(self._lone[rank].values())
        if caught:
            return first.latest <= position or not call.blocking
        if first.refused and self.went_on[rank] > first.latest:
            return first.latest <= position
        return first.latest < position
