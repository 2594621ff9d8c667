"""Watches a job's ranks until they have ended, and decides when to end them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from .._check.ledger import Ledger
from .._core import coverage
from .._core.clock import clock
from .._core.messages import (
    Covered,
    DumpStack,
    Exited,
    Finished,
    Kill,
    LeftTerminal,
    Logged,
    Note,
    Output,
    PhaseDone,
    Probe,
    Release,
    Snapshot,
    Stack,
    Started,
    Vote,
    Votes,
    WantFixture,
    WantTerminal,
)
from .._verdict.records import RankRecord, Run
from .plan import Host, Plan, Ranks, Result
from .stalls import Stalls
from .terminal_queue import TerminalQueue

# Seconds.
_TICK = 0.1
_PROBE_EVERY = 0.2
_STARTUP = 120.0  # for importing torch, which the test's timeout does not cover
_GRACE = 1.2  # for the other ranks to fail by themselves, or to end, once one has failed
_RELEASE_AFTER = 0.4  # of a peer's idle waiting
_STRANDED_AFTER = 0.7
_LAST_WORDS = 0.3


class Supervisor:
    def __init__(self, ranks: Ranks, plan: Plan, host: Host, result: Result) -> None:
        self._ranks, self._plan, self._host = ranks, plan, host
        self._result = result
        self._run = self._result.run
        self._records = self._run.ranks
        self._paused_for = 0.0
        self._began = self._probed = self._now()
        self._deadline = self._began + max(plan.timeout, _STARTUP)
        self._started: set[int] = set()
        self._released: set[int] = set()
        self._finished_at: dict[int, float] = {}
        self._stalls = Stalls(self._run, plan.timeout)
        self._troubles = itertools.count()
        self._trouble_at = self._gate_at = math.inf
        self._votes: dict[int, Vote] = {}
        self._terminal = TerminalQueue(ranks, host, self._result)

    def watch(self) -> None:
        try:
            while running := [r for r in self._records if r.exited is None and not r.kept]:
                self._poll(_TICK)
                if self._result.quit:
                    self._stop(running)
                elif not self._terminal.is_lent:
                    self._decide([r for r in running if r.exited is None and not r.stopped])
        finally:
            if self._terminal.is_lent:
                self._host.reclaim_terminal()
        self._run.elapsed = self._now() - self._began
        for record in self._records:
            if record.crashed:
                record.last_stderr = self._result.output.text(record.rank, "stderr")[-2000:]

    def _now(self) -> float:
        """A clock that stands still in the debugger, and while we run a fixture."""
        return clock() - self._paused_for

    def _poll(self, timeout: float) -> None:
        before, paused = clock(), self._terminal.is_lent
        events = self._ranks.poll(timeout)
        self._paused_for += clock() - before if paused else 0
        for rank, message in events:
            self._handle(self._records[rank], message)

    def _handle(self, record: RankRecord, message: object) -> None:
        rank = record.rank
        if isinstance(message, Output):
            self._result.output.add(rank, message)
            self._host.output(rank, message.stream, message.data)
        elif isinstance(message, Covered):
            coverage.merge(message.data)
        elif isinstance(message, Exited):
            self._on_exit(record, message)
        elif isinstance(message, Stack):
            # A snapshot of a living rank is better, but says nothing of a later crash.
            if not record.stopped or (message.frames and not self._stalls.has_heard_from(rank)):
                record.stack = message.frames
        elif record.stopped:
            pass  # what it says now comes of our killing its peers
        elif isinstance(message, Logged):
            self._stalls.forget(rank)
            if self._run.ledger:
                self._run.ledger.feed(rank, message.text)
        elif isinstance(message, Snapshot):
            self._stalls.add(rank, self._now(), message)
            record.stack, record.waiting = message.stack, message.waiting
        elif isinstance(message, Started):
            self._started.add(rank)
            if message.unchecked:
                why = f"collectives are not checked on this torch ({message.unchecked})"
                self._result.notices[:] = [why]
            if len(self._started) == len(self._records):
                self._deadline = self._now() + self._plan.timeout
        elif isinstance(message, PhaseDone):
            record.phases[message.phase] = message
            if message.outcome != "passed":
                self._on_trouble(record)
        elif isinstance(message, Finished):
            record.finished = message
            self._finished_at[rank] = self._now()
        else:
            self._on_request(rank, message)

    def _on_request(self, rank: int, message: object) -> None:
        if isinstance(message, WantFixture):
            before = clock()
            self._ranks.send(rank, self._host.fixture(message))
            self._paused_for += clock() - before
        elif isinstance(message, Vote):
            self._votes[rank] = message
        elif isinstance(message, Note):
            self._host.note(rank, message)
        elif isinstance(message, WantTerminal):
            self._terminal.join(rank, message)
        elif isinstance(message, LeftTerminal):
            self._result.quit |= message.quit
            if self._terminal.leave(rank):
                self._stalls.forget_all()
        else:
            self._result.extras.append((rank, message))

    def _on_exit(self, record: RankRecord, message: Exited) -> None:
        record.exited = message
        if self._terminal.leave(record.rank) or not record.stopped:
            self._stalls.forget_all()  # its leaving may yet release a peer
        if record.crashed and (message.lost or not self._plan.exits_expected):
            self._on_trouble(record)

    def _on_trouble(self, record: RankRecord) -> None:
        if record.trouble_order is None:
            record.trouble_order = next(self._troubles)
        self._trouble_at = min(self._trouble_at, self._now())

    def _decide(self, running: list[RankRecord]) -> None:
        now = self._now()
        if not running:
            return
        self._count_votes()
        self._release(running)
        if now >= self._trouble_at + _GRACE:
            self._stop(self._held_up_by_trouble(running))
        running = [record for record in running if not record.stopped and not record.kept]
        if running and now >= self._deadline:
            started = len(self._started) == len(self._records)
            seconds = self._plan.timeout if started else max(self._plan.timeout, _STARTUP)
            self._run.timed_out = f"timed out after {seconds:g} s{'' if started else ' starting'}"
            # Ranks at the gate are not at fault, and must not look hung.
            self._stop([r for r in running if not r.finished or r.rank in self._released])
            self._trouble_at = min(self._trouble_at, now)
            self._deadline = self._now() + 2 * _LAST_WORDS
        elif running and now >= self._probed + _PROBE_EVERY:
            asked, self._probed = self._probed, now
            if self._stalls.is_hopeless(now, asked, troubled=self._trouble_at < math.inf):
                self._stop([record for record in running if not record.finished])
                self._trouble_at = min(self._trouble_at, now)
            for record in running:
                self._ranks.send(record.rank, Probe())

    def _count_votes(self) -> None:
        if self._votes and all(
            r.rank in self._votes or r.exited or r.phase in ("teardown", "exit")
            for r in self._records
        ):
            cast = (self._votes.get(r.rank, Vote("ended")).value for r in self._records)
            votes = Votes(tuple(cast))
            while self._votes:
                self._ranks.send(self._votes.popitem()[0], votes)
        elif self._votes and self._stalls.blocked(_STRANDED_AFTER):
            # A rank left the example before a collective: let it go on to fail or finish.
            while self._votes:
                self._ranks.send(self._votes.popitem()[0], Votes(("stranded",)))

    def _release(self, running: list[RankRecord]) -> None:
        """Finished ranks wait at a gate, so that their leaving cannot break a peer's last call."""
        at_gate = [r for r in running if r.finished and r.rank not in self._released]
        working = [r for r in running if not r.finished]
        troubled = self._trouble_at < math.inf
        if not at_gate:
            return
        self._gate_at = min(self._gate_at, self._now())
        if working and not troubled and not self._is_gate_in_the_way(at_gate, working):
            return
        keep = (
            self._plan.reuse
            and not troubled
            and len(at_gate) == len(self._records)
            and all(r.finished and r.finished.reusable for r in at_gate)
        )
        for record in at_gate:
            record.kept = keep
            self._released.add(record.rank)
            if not keep:
                self._ranks.send(record.rank, Release())

    def _is_gate_in_the_way(self, at_gate: list[RankRecord], working: list[RankRecord]) -> bool:
        """A call that needs a finished rank fails when that rank leaves, as it would without us."""
        if self._stalls.blocked(_RELEASE_AFTER):
            return True
        ledger = self._run.ledger
        if ledger is None or self._now() < self._gate_at + _RELEASE_AFTER:
            return False
        pending = (item for record in working for item in ledger.unmatched(record.rank))
        return any(record.rank in item.missing for item in pending for record in at_gate)

    def _held_up_by_trouble(self, running: list[RankRecord]) -> list[RankRecord]:
        """A rank that failed or skipped may take its time over teardown, as in any test."""
        only_skips = not any(r.crashed or r.failed for r in self._records)
        blocked = self._stalls.blocked(_RELEASE_AFTER)
        if only_skips and self._plan.outlast_skips:
            return [record for record in running if record.rank in blocked]
        return [
            record
            for record in running
            if record.rank in blocked
            or (record.passed_so_far and not (only_skips and record.phase in ("teardown", "exit")))
            or (not only_skips and self._lingers(record))
        ]

    def _lingers(self, record: RankRecord) -> bool:
        """It cannot get out: it joins what the failure left running, or needs a peer that left."""
        if record.finished:
            return self._now() >= self._finished_at[record.rank] + _GRACE
        deserted = any(other.exited for other in self._records)
        return deserted and self._stalls.stands_in_torch(record.rank, _RELEASE_AFTER)

    def _stop(self, records: Collection[RankRecord]) -> None:
        """Takes their stacks, and kills them."""
        records = [record for record in records if not record.stopped]
        for record in records:
            self._stalls.forget(record.rank)
            self._ranks.send(record.rank, Probe(last=True))
        limit = _LAST_WORDS * (3 if coverage.options() else 1) if records else 0
        if silent := self._await_snapshots(records, limit):
            for record in silent:  # in C code that holds the GIL
                self._ranks.send(record.rank, DumpStack())
            self._await_snapshots(silent, _TICK)
        for record in records:
            if record.exited is None:
                record.stopped = True
                self._ranks.send(record.rank, Kill())

    def _await_snapshots(self, records: Collection[RankRecord], limit: float) -> list[RankRecord]:
        end = clock() + limit
        while True:
            records = [r for r in records if not (r.exited or self._stalls.has_heard_from(r.rank))]
            if not records or clock() >= end:
                return records
            self._poll(end - clock())


def blank_result(plan: Plan) -> Result:
    records = [RankRecord(rank) for rank in range(plan.world_size)]
    ledger = Ledger() if plan.check else None
    return Result(Run(records, ledger, exits_expected=plan.exits_expected))
