"""What the ranks' answers to probes say over time: who is blocked, and whether for good."""

from __future__ import annotations

import itertools
import math
from collections import deque

from .._check import deadlock
from .._check.ledger import Ledger, Mismatch, Unmatched
from .._check.log_format import NEW_GROUP, POINT_TO_POINT
from .._core.messages import Snapshot
from .._verdict.records import Run

# Seconds.
_DEADLOCK_AFTER = 0.55
_STILL_ON_GPU = 1.0
_MISMATCH_AFTER = 0.6  # for the backend to raise an error that the test catches
_AFTER_LEAVING = 2.0  # the same, where that error would come of a finished rank's exit
_FOR_LATE_RANKS = 5.0  # to make the call too, which may show who is the odd one out


class Stalls:
    """Keeps each rank's last snapshots, and says when the check has settled the verdict."""

    def __init__(self, run: Run, timeout: float) -> None:
        self._run, self._timeout = run, timeout
        self._samples = [deque[deadlock.Sample](maxlen=12) for _ in run.ranks]
        self._last: dict[int, Snapshot] = {}  # never forgotten: a busy rank logs all the time
        self._mismatch: Mismatch | None = None
        self._mismatch_at = math.inf
        self._suspected: dict[int, Unmatched] = {}
        self._was_unsound = False

    def add(self, rank: int, now: float, snapshot: Snapshot) -> None:
        self._samples[rank].append((now, snapshot))
        self._last[rank] = snapshot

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
        """Whether it has stood in a call that needs peers, idle or not: stores poll, NCCL spins."""
        last = self._still(rank, span)
        return last is not None and (last.waiting or last.within not in ("other", "handle"))

    def spins_in_vain(self, rank: int, span: float, on_gpu: bool) -> bool:
        """Whether it stands in torch for a peer, and not for a long transfer or backward pass."""
        if not self.stands_in_torch(rank, span):
            return False
        within, ledger = self._last[rank].within, self._run.ledger
        if ledger and within not in ("store", "new_group"):
            return bool(ledger.unmatched(rank))
        return on_gpu or within != "handle"  # in a backward pass, only NCCL waits busily

    def _still(self, rank: int, span: float) -> Snapshot | None:
        """The rank's last snapshot, if its stack has been the same for `span` seconds."""
        if not (samples := self._samples[rank]):
            return None
        now, last = samples[-1]
        alike = itertools.takewhile(lambda s: s[1].stack == last.stack, reversed(samples))
        return last if now - min(when for when, _ in alike) >= span else None

    def note_deadlock(self, blocked: dict[int, Snapshot]) -> None:
        """Puts into the run those of the blocked ranks that wait for nobody but each other."""
        if ledger := self._run.ledger:
            size = len(self._run.ranks)
            self._run.deadlock = deadlock.find(ledger, blocked, (), size, self._timeout)

    def verdict_is_certain(self, now: float, asked: float, troubled: bool) -> bool:
        """Whether the check has found a fault that is sure to stand. A deadlock goes into the run.

        `asked` is the time of the last probe. Once a rank is in trouble, that explains any wait.
        """
        ledger = self._run.ledger
        if ledger is None:
            return False
        # Seen twice, since the backend may be about to refuse the call itself.
        was_unsound, self._was_unsound = self._was_unsound, bool(ledger.unsound())
        if ledger.races or (was_unsound and self._was_unsound):
            return True
        # A rank that has not answered the last probe may be anywhere by now.
        latest = {r: s[-1][1] for r, s in enumerate(self._samples) if s and s[-1][0] >= asked}
        if found := ledger.mismatch(errors_were_caught=True):
            if found is not self._mismatch:
                self._mismatch, self._mismatch_at = found, now
            if found is ledger.upheld or self._is_final(found, now):
                ledger.upheld = found  # a late rank may yet leave, and give the others an error
                if not self._awaits_late_ranks(found, now):
                    return True
        return not troubled and (self._deadlocks(ledger, latest) or self._hangs(ledger, latest))

    def _is_final(self, found: Mismatch, now: float) -> bool:
        records = self._run.ranks
        leaving = any(
            records[r].finished and e.call.op != NEW_GROUP for r, e in found.entries.items()
        )
        if now < self._mismatch_at + (_AFTER_LEAVING if leaving else _MISMATCH_AFTER):
            return False
        return deadlock.is_final(found, self._last, self._ended(), self._timeout)

    def _awaits_late_ranks(self, found: Mismatch, now: float) -> bool:
        call = next(iter(found.entries.values())).call
        if call.op in POINT_TO_POINT or now >= self._mismatch_at + _FOR_LATE_RANKS:
            return False
        not_coming = *self._ended(), *self.blocked(_DEADLOCK_AFTER)
        return any(rank not in found.entries and rank not in not_coming for rank in call.members)

    def _ended(self) -> list[int]:
        """The ranks that have finished or exited, and so make no more of the test's calls."""
        return [record.rank for record in self._run.ranks if record.exited or record.finished]

    def _deadlocks(self, ledger: Ledger, latest: dict[int, Snapshot]) -> bool:
        records = self._run.ranks
        blocked = {r: s for r, s in self.blocked(_DEADLOCK_AFTER).items() if r in latest}
        gone = [record.rank for record in records if record.exited]
        finished = [record.rank for record in records if record.finished]
        working = {r: s for r, s in self._last.items() if r not in finished and r not in gone}
        # Found twice running, since a call may have released a rank just after it answered.
        before = self._suspected
        self._suspected = deadlock.find(ledger, blocked, gone, len(records), self._timeout)
        if not self._suspected and not self._run.policy.exit_is_no_fault:
            self._suspected = deadlock.deserted_on_gpu(ledger, working, finished, self._timeout)
        if self._suspected == before:
            self._run.deadlock = before
        return bool(self._run.deadlock)

    def _hangs(self, ledger: Ledger, latest: dict[int, Snapshot]) -> bool:
        working = [rank for rank in latest if not self._run.ranks[rank].finished]
        still = {rank: last for rank in working if (last := self._still(rank, _STILL_ON_GPU))}
        ledger.stuck_on_gpu = list(deadlock.stuck_on_gpu(ledger, still, self._timeout))
        return bool(ledger.stuck_on_gpu)
