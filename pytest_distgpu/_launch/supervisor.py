"""Watches a job's ranks until they have ended, and decides when to end them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Collection

from .._core import coverage, notices, stacks
from .._core.clock import Stopwatch, clock
from .._core.debug import log
from .._core.messages import (
    Closing,
    Covered,
    DumpStack,
    Exited,
    Finished,
    Interrupt,
    Kill,
    LeftTerminal,
    Logged,
    Note,
    Notice,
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
from .._verdict import findings
from .._verdict.judge import would_be_green
from .._verdict.records import RankRecord
from .interrupts import Interrupts
from .plan import Host, LaunchPlan, RankSet, Result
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
_DUMPING = 1.0  # for a rank to get a turn on a busy machine, and write its stack
_CLOSING = 10.0  # for our own destroy_process_group()

_NOT_CLOSED = (
    "destroy_process_group() hung after {} ({names}), as it does while a CUDA graph or a call "
    "is alive; the ranks were killed and the verdict stands"
)


class RankState(enum.Enum):
    """Where a rank is in its life. It only moves down this list, and may leave states out."""

    STARTING = enum.auto()  # importing torch, which the test's timeout does not cover
    RUNNING = enum.auto()  # at work on the job
    AT_GATE = enum.auto()  # finished, and keeping its sockets open for its peers' last calls
    RELEASED = enum.auto()  # running the test's exit handlers and finalizers
    CLOSING = enum.auto()  # done with all that is the test's: closing our group, and exiting
    KEPT = enum.auto()  # finished, and living on for the next job
    STOPPED = enum.auto()  # killed by us, and not yet reaped
    EXITED = enum.auto()


_WORKING = (RankState.STARTING, RankState.RUNNING)
_ALIVE = (*_WORKING, RankState.AT_GATE, RankState.RELEASED)


class Supervisor:
    """Handles the events of one job's ranks in one thread, and ends those that cannot finish.

    A rank is *in trouble* once it has failed, skipped or crashed. Its peers then get a grace
    period to end by themselves, since their own failures may be the better explanation. While the
    outcome would be green, they get the whole timeout: a later failure would change it.
    """

    def __init__(
        self, ranks: RankSet, plan: LaunchPlan, host: Host, clock: Callable[[], float] = clock
    ) -> None:
        self._ranks, self._plan, self._host = ranks, plan, host
        self._stopwatch = Stopwatch(clock)
        self._result = Result.empty(plan)
        self._run = self._result.run
        self._records = self._run.ranks
        self._states = [RankState.STARTING] * plan.world_size
        self._began = self._probed = self._now()
        self._deadline = self._began + max(plan.timeout, _STARTUP)
        self._starting = set(range(plan.world_size))  # also those that died doing so
        self._dumped: set[int] = set()  # the ranks that gave a Stack, by signal or at their exit
        self._finished_at: dict[int, float] = {}
        self._stalls = Stalls(self._run, plan.timeout)
        self._troubles = itertools.count()
        self._trouble_at = self._gate_at = math.inf
        self._failed_at = math.inf  # since when the outcome cannot be green
        self._votes: dict[int, Vote] = {}
        self._terminal = TerminalQueue(ranks, host)
        self._closing_at: dict[int, float] = {}
        self._interrupts = Interrupts()
        self._interrupted: list[RankRecord] | None = None

    def watch(self) -> Result:
        """Returns once every rank has exited or is kept. After Ctrl-C, it then raises."""
        __tracebackhide__ = True
        try:
            with self._interrupts.held():
                while self._in(*_ALIVE, RankState.CLOSING, RankState.STOPPED):
                    self._step()
        finally:
            if self._terminal.is_lent:
                self._host.reclaim_terminal()
        if self._interrupts.seen:
            raise KeyboardInterrupt(_whereabouts(self._interrupted or ()))
        self._run.elapsed = self._now() - self._began
        self._result.quit = self._terminal.quit
        self._result.summary_lines += findings.summary_lines(self._run)
        if any(record.abandoned for record in self._records) and self._failed_at == math.inf:
            self._result.summary_lines.append(_NOT_CLOSED)
        return self._result

    def _step(self) -> None:
        self._poll(_TICK)
        if self._terminal.quit or (self._interrupts.seen and self._terminal.is_lent):
            self._stop(self._in(*_ALIVE, RankState.CLOSING))
        elif self._interrupts.seen and self._interrupted is None:
            self._interrupt()
        elif not self._terminal.is_lent:
            self._decide()

    def _in(self, *states: RankState) -> list[RankRecord]:
        return [record for record in self._records if self._states[record.rank] in states]

    def _move(self, record: RankRecord, state: RankState) -> None:
        log.debug("rank %d: %s", record.rank, state.name)
        self._states[record.rank] = state
        record.stopped |= state is RankState.STOPPED
        record.kept |= state is RankState.KEPT

    def _now(self) -> float:
        """A clock that stands still in the debugger, while we run a fixture, and under Ctrl-Z."""
        return self._stopwatch.read()

    def _poll(self, timeout: float) -> None:
        events = self._ranks.poll(timeout)
        self._stopwatch.read(paused=self._terminal.is_lent)
        for rank, message in events:
            if not log.disabled:
                log.debug("from rank %d: %.400s", rank, _brief(message))
            self._handle(self._records[rank], message)

    def _handle(self, record: RankRecord, message: object) -> None:
        rank = record.rank
        if isinstance(message, Output):
            self._result.output.add(rank, message)
            self._host.output(rank, message.stream, message.data)
        elif isinstance(message, Covered):
            coverage.merge(message.data)
        elif isinstance(message, Notice):
            notices.add(message.text)
        elif isinstance(message, Exited):
            self._on_exit(record, message)
        elif isinstance(message, Stack):
            self._dumped.add(rank)
            # A snapshot of a living rank is better, but says nothing of a later crash.
            if not record.stopped or (message.frames and not self._stalls.has_heard_from(rank)):
                # It may have ended the wait of its last snapshot, and hang with the GIL since.
                then, now = map(stacks.own_frames, (record.stack, message.frames))
                record.waiting &= then[-1:] == now[-1:]
                record.stack = message.frames
        elif record.stopped or record.abandoned:
            pass  # what it says now comes of our killing its peers
        elif isinstance(message, Logged):
            self._stalls.forget(rank)
            if self._run.ledger:
                self._run.ledger.feed(rank, message.text)
        elif isinstance(message, Snapshot):
            self._stalls.add(rank, self._now(), message)
            record.stack, record.waiting = message.stack, message.waiting
        elif isinstance(message, Started):
            self._starting.discard(rank)
            self._move(record, RankState.RUNNING)
            if message.unchecked:
                why = f"collectives are not checked on this torch ({message.unchecked})"
                self._result.summary_lines[:] = [why]
            if not self._starting:
                self._deadline = self._now() + self._plan.timeout
        elif isinstance(message, PhaseDone):
            record.phases[message.phase] = message
            if message.outcome != "passed":
                self._on_trouble(record)
        elif isinstance(message, Closing):
            self._move(record, RankState.CLOSING)
            self._closing_at[rank] = self._now()
        elif isinstance(message, Finished):
            record.finished = message
            self._move(record, RankState.AT_GATE)
            self._finished_at[rank] = self._now()
        else:
            self._on_request(rank, message)

    def _on_request(self, rank: int, message: object) -> None:
        if isinstance(message, WantFixture):
            with self._interrupts.allowed():
                self._ranks.send(rank, self._host.fixture(message))
            self._stopwatch.read(paused=True)
        elif isinstance(message, Vote):
            self._votes[rank] = message
        elif isinstance(message, Note):
            self._host.note(rank, message)
        elif isinstance(message, WantTerminal):
            self._terminal.join(rank, message)
        elif isinstance(message, LeftTerminal):
            self._terminal.quit |= message.quit
            if self._terminal.leave(rank):
                self._stalls.forget_all()
        else:
            self._result.extras.append((rank, message))

    def _on_exit(self, record: RankRecord, message: Exited) -> None:
        record.exited = message
        if message.lost:
            record.stopped = False  # if we asked for its end, that was because it had gone silent
        elif record.crashed and record.phase == "call":
            self._skip_by_exit_code(record, message.code)
        if record.crashed:
            record.last_stderr = self._result.output.text(record.rank, "stderr")
        self._move(record, RankState.EXITED)
        if self._terminal.leave(record.rank) or not record.stopped:
            self._stalls.forget_all()  # its leaving may yet release a peer
        if self._run.crashed(record):
            self._on_trouble(record)

    def _skip_by_exit_code(self, record: RankRecord, code: int) -> None:
        """Records a skip for a rank that left by `os._exit`, with a code that the policy lists."""
        if reason := self._plan.policy.skip_codes.get(code):
            record.phases["call"] = PhaseDone("call", "skipped", reason=reason)
            record.stopped = True  # so its exit is no crash
            self._on_trouble(record)

    def _on_trouble(self, record: RankRecord) -> None:
        if record.trouble_order is None:
            record.trouble_order = next(self._troubles)
        self._trouble_at = min(self._trouble_at, self._now())
        if not would_be_green(self._run):
            self._give_up()
        elif not self._interrupts.seen and not any(other.stopped for other in self._records):
            self._failed_at = math.inf  # a stranded rank can speak before the one that left

    def _give_up(self) -> None:
        """Starts the grace period: the test can no longer be green."""
        self._failed_at = min(self._failed_at, self._now())
        self._trouble_at = min(self._trouble_at, self._failed_at)

    def _decide(self) -> None:
        now = self._now()
        self._count_votes()
        self._release()
        self._abandon_closing(now)
        if now >= self._failed_at + _GRACE:
            self._stop(self._held_up_by_failure())
        elif now >= self._trouble_at + _GRACE:
            self._stop(self._stranded())
        if not self._in(*_ALIVE):
            return
        if now >= self._deadline:
            self._time_out(now)
        elif now >= self._probed + _PROBE_EVERY:
            self._probe(now)

    def _interrupt(self) -> None:
        """Passes Ctrl-C on, so that ranks tear their fixtures down."""
        self._interrupted = self._in(RankState.RUNNING)
        for record in self._interrupted:
            self._ranks.send(record.rank, Interrupt())
        self._stop(self._in(RankState.STARTING))
        self._give_up()

    def _abandon_closing(self, now: float) -> None:
        """Kills the ranks that our own last call keeps alive. That is no fault of the test's."""
        patience = _CLOSING if self._failed_at == math.inf else _GRACE
        for record in self._in(RankState.CLOSING):
            if now >= self._closing_at[record.rank] + patience:
                record.abandoned, self._states[record.rank] = True, RankState.STOPPED
                self._ranks.send(record.rank, Kill())

    def _time_out(self, now: float) -> None:
        self._run.timed_out = f"timed out after {self._plan.timeout:g} s"
        if self._starting:
            self._run.timed_out = (
                f"timed out after {max(self._plan.timeout, _STARTUP):g} s starting"
            )
        # Ranks at the gate are not at fault, and must not look hung.
        self._stop(self._in(*_WORKING, RankState.RELEASED))
        self._give_up()
        self._deadline = self._now() + 2 * _LAST_WORDS

    def _probe(self, now: float) -> None:
        """Judges the answers to the last probe, and sends the next."""
        asked, self._probed = self._probed, now
        if self._stalls.verdict_is_certain(now, asked, troubled=self._trouble_at < math.inf):
            self._stop(self._in(*_WORKING))
            self._give_up()
        for record in self._in(*_ALIVE):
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

    def _release(self) -> None:
        """Lets ranks through the gate, once their leaving cannot break a peer's last call."""
        at_gate, working = self._in(RankState.AT_GATE), self._in(*_WORKING)
        failed = self._failed_at < math.inf
        if not at_gate:
            return
        self._gate_at = min(self._gate_at, self._now())
        if working and not failed and not self._is_gate_in_the_way(at_gate, working):
            return
        troubled = self._trouble_at < math.inf
        if self._plan.policy.keep_ranks_for:  # their state must outlast a skip
            troubled = failed or any(record.failed for record in self._records)
        keep = (
            self._plan.reuse
            and not troubled
            and len(at_gate) == len(self._records)
            and all(r.finished and r.finished.reusable for r in at_gate)
        )
        for record in at_gate:
            self._move(record, RankState.KEPT if keep else RankState.RELEASED)
            if not keep:
                self._ranks.send(record.rank, Release())

    def _is_gate_in_the_way(self, at_gate: list[RankRecord], working: list[RankRecord]) -> bool:
        """Whether a call needs a finished rank. It must fail, as it would without the gate."""
        if self._stalls.blocked(_RELEASE_AFTER):
            return True
        ledger = self._run.ledger
        if self._now() < self._gate_at + _RELEASE_AFTER:
            at_gate = [record for record in at_gate if not record.passed_so_far]
        if ledger is None or not at_gate:
            return False
        pending = (item for record in working for item in ledger.unmatched(record.rank))
        return any(record.rank in item.missing for item in pending for record in at_gate)

    def _held_up_by_failure(self) -> list[RankRecord]:
        """The ranks to stop after the grace period.

        One that failed or skipped may take its time over teardown, as in any test.
        """
        blocked = self._stalls.blocked(_RELEASE_AFTER)
        return [
            record
            for record in self._in(*_ALIVE)
            if record.rank in blocked or record.passed_so_far or self._lingers(record)
        ]

    def _stranded(self) -> list[RankRecord]:
        """The ranks to stop while the outcome would be green: those that can never end."""
        blocked, working = self._stalls.blocked(_RELEASE_AFTER), self._in(*_WORKING)
        leaving = self._in(RankState.AT_GATE, RankState.RELEASED)
        stuck = [r for r in leaving if r.rank in blocked or (r.failed and self._lingers(r))]
        # While one rank works, it may yet release the others.
        busy, on_gpu = [r.rank for r in working if r.rank not in blocked], self._plan.placement.gpus
        if all(self._stalls.spins_in_vain(rank, _GRACE, bool(on_gpu)) for rank in busy):
            if working:
                self._stalls.note_deadlock(blocked)
            return working + stuck
        return []

    def _lingers(self, record: RankRecord) -> bool:
        """Whether it cannot exit: it joins what the failure left running, or a peer that left."""
        if record.finished:
            return self._now() >= self._finished_at[record.rank] + _GRACE
        deserted = any(other.exited for other in self._records)
        return deserted and self._stalls.stands_in_torch(record.rank, _RELEASE_AFTER)

    def _stop(self, records: Collection[RankRecord]) -> None:
        """Takes their stacks, and kills them."""
        for record in records:
            self._stalls.forget(record.rank)
            self._ranks.send(record.rank, Probe(last=True))
        limit = _LAST_WORDS
        if records and coverage.options():
            limit *= 3  # they send their coverage too
        silent = self._await_snapshots(records, limit)
        # Their records end here: the signal can cut a C call short, and so release the peers.
        for record in records:
            if record.exited is None:
                self._move(record, RankState.STOPPED)
        for record in silent:  # in C code that holds the GIL
            self._ranks.send(record.rank, DumpStack())
        for record in self._await_snapshots(silent, _DUMPING):
            record.waiting = False  # one that only waits would have answered
        for record in records:
            if record.exited is None:
                self._ranks.send(record.rank, Kill())

    def _await_snapshots(self, records: Collection[RankRecord], limit: float) -> list[RankRecord]:
        end = self._now() + limit
        while True:
            records = [r for r in records if not (r.exited or self._stalls.has_heard_from(r.rank))]
            records = [r for r in records if r.rank not in self._dumped]
            if not records or self._now() >= end:
                return records
            self._poll(min(end - self._now(), _TICK))


def _brief(message: object) -> str:
    """A message for the debug log, with the user's line in place of a whole stack."""
    if isinstance(message, Snapshot):
        return f"{dataclasses.replace(message, stack=())}{stacks.at(message.stack)}"
    return repr(message)


def _whereabouts(records: Collection[RankRecord]) -> str:
    """Where Ctrl-C met the ranks. pytest would show a line of ours."""

    def place(record: RankRecord) -> str:
        errors = (done.error.frames for done in record.phases.values() if done.error)
        return stacks.at(next(errors, record.stack))

    groups = stacks.grouped(records, place)
    return "; ".join(stacks.name_ranks(r.rank for r in same) + place(same[0]) for same in groups)
