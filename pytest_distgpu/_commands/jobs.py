"""One job of children: feeds their logs to a ledger, and says what the check finds there.

Only the check's findings count here. A rank's own error or exit status is its launcher's business.
"""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

from .._check.call_text import Finding
from .._check.ledger import Ledger
from .._child.joining import PATIENCE
from .._child.messages import Opened
from .._core.messages import PHASES, Exited, Finished, PhaseDone, Snapshot
from .._core.stacks import name_ranks
from .._launch.stalls import Stalls
from .._verdict import findings
from .._verdict.records import RankRecord, Run
from .children import Child


@dataclass
class _Seat:
    """A child's part in a job."""

    child: Child
    log: str
    offset: int = 0  # of what has been read from the log
    has_left: bool = False  # it destroyed its group, or ended
    left_cleanly: bool = False  # it destroyed its group, with no exception in flight

    @property
    def has_finished(self) -> bool:
        """Whether it came to its own end. Its launcher may have killed it afterwards."""
        return self.child.status == 0 or (self.left_cleanly and self.child.status is None)

    def new_lines(self) -> str:
        with contextlib.suppress(FileNotFoundError), open(self.log, "rb") as file:
            file.seek(self.offset)
            lines, newline, _ = file.read().rpartition(b"\n")
            self.offset += len(lines + newline)
            return lines.decode()
        return ""


class ChildJob:
    """The children that have opened one default group together."""

    def __init__(self, first: Opened, number: int, now: float) -> None:
        self.name, self.number, self.world_size = first.job, number, first.world_size
        self._ledger = Ledger()
        self._run = Run([RankRecord(rank) for rank in range(first.world_size)], self._ledger)
        self._stalls = Stalls(self._run, PATIENCE)
        self._seats: dict[int, _Seat] = {}
        self._began = now

    @property
    def ranks(self) -> list[Child]:
        """The living children that are still in the group."""
        return [seat.child for seat in self._seats.values() if not seat.has_left]

    @property
    def is_over(self) -> bool:
        """Whether every rank has come and exited."""
        ended = [seat for seat in self._seats.values() if seat.child.has_ended]
        return len(ended) == self.world_size

    def admits(self, opened: Opened) -> bool:
        """A store that is used for a second group gives the same name, and so a taken seat."""
        is_same = (opened.job, opened.world_size) == (self.name, self.world_size)
        return is_same and opened.rank not in self._seats

    def add(self, child: Child, opened: Opened) -> None:
        self._seats[opened.rank] = _Seat(child, opened.log)
        child.rank, child.job_number = opened.rank, self.number

    def _ranks_of(self, child: Child) -> list[int]:
        return [rank for rank, seat in self._seats.items() if seat.child is child]

    def read_logs(self, now: float) -> None:
        for rank, seat in self._seats.items():
            if seat.log and (text := seat.new_lines()):
                self._ledger.feed(rank, text)
                self._stalls.forget(rank)
                seat.child.progressed_at = now

    def saw(self, child: Child, snapshot: Snapshot, now: float) -> None:
        for rank in self._ranks_of(child):
            if not self._seats[rank].has_left:
                self._stalls.add(rank, now, snapshot)
                record = self._run.ranks[rank]
                record.stack, record.waiting = snapshot.stack, snapshot.waiting

    def left(self, child: Child, cleanly: bool) -> None:
        """Notes that a child has destroyed its group or has ended."""
        for rank in self._ranks_of(child):
            seat = self._seats[rank]
            if not seat.has_left:
                seat.has_left, seat.left_cleanly = True, cleanly
            if child.has_ended:
                self._run.ranks[rank] = _ended(rank, seat.has_finished)
            self._stalls.forget_all()  # its leaving may yet release a peer

    def holds_back(self, child: Child) -> bool:
        """Whether a call of the child has failed for want of a rank whose own end is unknown.

        If the child exited now, its launcher would kill that rank, and so hide how it was to end.
        """
        if not self._ledger.saw_error:
            return False
        pending = (item for rank in self._ranks_of(child) for item in self._ledger.unmatched(rank))
        awaited = {rank for item in pending for rank in item.missing}
        return any(rank in awaited and not s.child.has_ended for rank, s in self._seats.items())

    def certain_finding(self, now: float, asked: float) -> Finding | None:
        """A finding for which the ranks should be killed. `asked` is the time of the last probe."""
        troubled = any(s.child.has_ended and not s.has_finished for s in self._seats.values())
        if not self._stalls.verdict_is_certain(now, asked, troubled):
            return None
        records = [dataclasses.replace(r, stopped=not r.exited) for r in self._run.ranks]
        run = dataclasses.replace(self._run, ranks=records, elapsed=now - self._began)
        return findings.find_mismatch(run, failed=troubled) or findings.find_deadlock(run, {})

    def finding(self, now: float) -> Finding | None:
        """What the logs show so far, whether or not the ranks have ended."""
        run = self._so_far(now)
        failed = [rank for rank, seat in self._seats.items() if _has_failed(seat)]
        # The others may have been killed by their launcher, or be at work still.
        in_doubt = [record.rank for record in run.ranks if not record.finished]
        if found := findings.find_mismatch(run, failed=bool(failed)):
            return found
        stranded = [rank for rank in in_doubt if self._ledger.unmatched(rank)]
        if stranded != in_doubt or not set(stranded) <= set(failed):
            return None  # a rank's own failure explains what its peers met
        return findings.find_deadlock(run, dict.fromkeys(stranded, ()))

    def summary_lines(self, now: float) -> list[str]:
        """What was left unchecked, in the form that `_plugin/summary.py` takes."""
        if not any(seat.log for seat in self._seats.values()):
            return findings.summary_lines(Run([], None))
        lines = findings.summary_lines(self._so_far(now))
        absent = set(range(self.world_size)) - self._seats.keys()
        if absent and self._ledger.positions:
            why = f"{name_ranks(absent)} of a job ran outside the simulation"
            lines.append(f"not every call was checked in {{}} ({{names}}): {why}")
        return lines

    def _so_far(self, now: float) -> Run:
        # Where every call is matched, how the ranks go on or end changes nothing about those calls.
        is_whole = self._ledger.is_settled and len(self._seats) == self.world_size
        records = list(self._run.ranks)
        for rank, seat in self._seats.items():
            if is_whole or seat.has_finished:
                records[rank] = _ended(rank, has_finished=True)
        return dataclasses.replace(self._run, ranks=records, elapsed=now - self._began)


def _has_failed(seat: _Seat) -> bool:
    return seat.has_left and not seat.has_finished


def _ended(rank: int, has_finished: bool) -> RankRecord:
    if not has_finished:
        return RankRecord(rank, exited=Exited(1))
    passed = {phase: PhaseDone(phase, "passed") for phase in PHASES}
    return RankRecord(rank, passed, Finished(), Exited(0))
