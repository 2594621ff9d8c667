"""What the ranks' answers to probes say over time: who is blocked, and whether for good."""

from __future__ import annotations

import itertools
import math
from collections import deque

from .._check import deadlock
from .._check.ledger import Unmatched
from .._core.messages import Snapshot
from .._verdict.records import Run

# Seconds.
_DEADLOCK_AFTER = 0.55
_MISMATCH_AFTER = 1.0


class Stalls:
    def __init__(self, run: Run, timeout: float) -> None:
        self._run, self._timeout = run, timeout
        self._samples = [deque[deadlock.Sample](maxlen=12) for _ in run.ranks]
        self._mismatch_at = math.inf
        self._suspected: dict[int, Unmatched] = {}

    def add(self, rank: int, now: float, snapshot: Snapshot) -> None:
        self._samples[rank].append((now, snapshot))

    def has_heard_from(self, rank: int) -> bool:
        return bool(self._samples[rank])

    def forget(self, rank: int) -> None:
        self._samples[rank].clear()

    def forget_all(self) -> None:
        for samples in self._samples:
            samples.clear()

    def blocked(self, span: float) -> dict[int, Snapshot]:
        """The ranks that have done nothing but wait for peers for `span` seconds."""
        return {
            record.rank: samples[-1][1]
            for record, samples in zip(self._run.ranks, self._samples, strict=True)
            if not record.exited and deadlock.is_idle(samples, span) and samples[-1][1].waiting
        }

    def stands_in_torch(self, rank: int, span: float) -> bool:
        """It has stood in one call that needs peers, idle or not: stores poll, and NCCL spins."""
        if not (samples := self._samples[rank]):
            return False
        now, last = samples[-1]
        alike = itertools.takewhile(lambda s: s[1].stack == last.stack, reversed(samples))
        since = min(when for when, _ in alike)
        in_torch = last.stack[-1].file.endswith(("distributed_c10d.py", "rendezvous.py"))
        return (last.waiting or in_torch) and now - since >= span

    def note_deadlock(self, blocked: dict[int, Snapshot]) -> None:
        """Puts into the run those of the blocked ranks that wait for nobody but each other."""
        if ledger := self._run.ledger:
            size = len(self._run.ranks)
            self._run.deadlock = deadlock.find(ledger, blocked, (), size, self._timeout)

    def is_hopeless(self, now: float, asked: float, troubled: bool) -> bool:
        """Whether a mismatch or a deadlock has settled the verdict. A deadlock goes into the run.

        `asked` is the time of the last probe. Once a rank is in trouble, that explains any wait.
        """
        ledger, records = self._run.ledger, self._run.ranks
        if ledger is None:
            return False
        # A rank that has not answered the last probe may be anywhere by now.
        latest = {r: s[-1][1] for r, s in enumerate(self._samples) if s and s[-1][0] >= asked}
        blocked = {r: s for r, s in self.blocked(_DEADLOCK_AFTER).items() if r in latest}
        gone = [record.rank for record in records if record.exited]
        if found := ledger.mismatch(errors_were_caught=True):
            self._mismatch_at = min(self._mismatch_at, now)
            waited = now >= self._mismatch_at + _MISMATCH_AFTER
            if waited and deadlock.is_final(found, latest, blocked, gone, self._timeout):
                return True
        if troubled:
            return False
        # Found twice running, since a call may have released a rank just after it answered.
        before = self._suspected
        self._suspected = deadlock.find(ledger, blocked, gone, len(records), self._timeout)
        if self._suspected == before:
            self._run.deadlock = before
        return bool(self._run.deadlock)
