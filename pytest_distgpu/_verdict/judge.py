"""One verdict from the records of all ranks: failure outranks skip, and skip outranks pass."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .._check import call_reports
from .._check.call_text import Finding
from .._core import limits
from .._core.messages import Frame, Outcome, Phase, PhaseDone
from .._core.stacks import at, format_stack, grouped, name_ranks, own_frames, without_addresses
from . import watchdog
from .findings import find_deadlock, find_mismatch
from .records import RankRecord, Run
from .stranded import says_peer_left

_LAST_ERROR = 2000  # characters of stderr; earlier errors may have been caught
_DURING = {"setup": " in setup", "call": "", "teardown": " in teardown", "exit": " on the way out"}


@dataclass(frozen=True)
class Cause:
    """One reason for a verdict, shared by the ranks that failed or skipped alike."""

    ranks: tuple[int, ...]
    phase: Phase
    summary: str  # one line, with the ranks
    heading: str
    text: str
    done: PhaseDone | None = None  # if the cause is an exception
    follows: bool = False  # it is the backend's complaint about the mismatch that leads


@dataclass(frozen=True)
class Verdict:
    """The outcome of a test on all of its ranks, and the text of its report."""

    outcome: Outcome
    phase: Phase = "call"
    causes: tuple[Cause, ...] = ()  # the one at fault first
    notes: tuple[str, ...] = ()  # stranded ranks, last calls
    unfinished: str = ""  # names the ranks whose test was cut short, for a green report's one line

    @property
    def text(self) -> str:
        parts = [f"{cause.heading}\n{cause.text}".rstrip() for cause in self.causes]
        return "\n\n".join(filter(None, [*parts, "\n".join(self.notes)]))


@dataclass(frozen=True)
class _Fault:
    record: RankRecord
    phase: Phase
    done: PhaseDone | None  # None for a crash
    expected: bool  # an xfail covers it

    @property
    def message(self) -> str:
        return self.done.error.message if self.done and self.done.error else ""

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.done.error.frames if self.done and self.done.error else ()

    @property
    def abort_output(self) -> str:
        """The end of its stderr, if it aborted, as a backend's own thread does on an error."""
        aborted = self.record.exited and self.record.exited.code == -signal.SIGABRT
        return self.record.last_stderr if aborted and self.done is None else ""

    @property
    def by_watchdog(self) -> bool:
        return watchdog.timed_out(self.message or self.abort_output)

    @property
    def is_stranded(self) -> bool:
        if self.done is not None and self.done.error and self.done.error.stranded:
            return True
        return self.by_watchdog or says_peer_left(self.abort_output[-_LAST_ERROR:])


def would_be_green(run: Run) -> bool:
    """Whether some rank has skipped or failed as expected, and none has done worse."""
    own = [fault for fault in _faults(run) if not fault.is_stranded]
    phases = (done for record in run.ranks for done in record.phases.values())
    skipped = any(done.outcome == "skipped" for done in phases)
    return (skipped or bool(own)) and all(fault.expected for fault in own)


def judge(run: Run) -> tuple[Verdict, Verdict]:
    """The verdict on the test, and that on its teardown."""
    faults = list(_faults(run))
    survivors = [record for record in run.ranks if not run.died_as_expected(record)]
    own = [fault for fault in faults if not fault.is_stranded]
    skips = [
        (record, done)
        for record in run.ranks
        for done in record.phases.values()
        if done.outcome == "skipped"
    ]
    # An error in teardown is reported there, unless it cut another rank's test short.
    bodies_ended = all(
        record.phase in ("teardown", "exit") and not _stranded_in_test(record)
        for record in survivors
    )
    late = [f for f in own if f.phase == "teardown" and f.done is not None]
    early = [f for f in own if f not in late]
    if late and not early and not bodies_ended:
        early, late = late, []
    teardown = Verdict("passed", "teardown")
    if late:
        teardown = Verdict("failed", "teardown", _causes(late))
    elif early and run.timed_out and any(r.stopped and r.phase == "teardown" for r in run.ranks):
        teardown = Verdict("failed", "teardown", (_timeout(run),))

    causes = _causes(early)
    # An expected failure does not explain why another rank hung in its test.
    hung = any(record.stopped and record.passed_so_far for record in run.ranks)
    unexplained = not early or (hung and all(fault.expected for fault in early))
    only_stranded = [] if own or skips else faults
    if finding := find_mismatch(run, failed=bool(faults)):
        causes = (_from_finding(finding), *(replace(c, follows=_by_backend(c)) for c in causes))
    elif unexplained and (finding := _absence(run, only_stranded)):
        causes = (_from_finding(finding), *causes)
    elif unexplained and run.timed_out:
        causes = (_timeout(run), *causes)
    elif not causes:
        causes = _causes(only_stranded)
    if not skips:
        causes = (*_outlived(run), *causes)  # what went wrong in its peers may come of that

    if causes:
        phase: Phase = "setup" if causes[0].phase == "setup" else "call"
        notes = _notes(run, faults, causes)
        return Verdict("failed", phase, causes, notes, _unfinished(run)), teardown
    if skips:
        return _skip(skips, run), teardown
    if not late and (cut := [r.rank for r in survivors if not run.completed(r)]):
        text = f"{name_ranks(cut)} did not finish"
        return Verdict("failed", "call", (Cause(tuple(cut), "call", text, text, ""),)), teardown
    return Verdict("passed"), teardown


def _absence(run: Run, stranded: Sequence[_Fault]) -> Finding | None:
    """Calls that some rank never came to, where no rank has failed by itself."""
    ended = [fault.record.rank for fault in stranded if fault.by_watchdog]
    frames = {fault.record.rank: fault.frames for fault in stranded}
    return watchdog.blame(run, ended) or find_deadlock(run, frames)


def _outlived(run: Run) -> tuple[Cause, ...]:
    """The ranks that were to crash, and passed their test."""
    ranks = tuple(
        record.rank
        for record in run.ranks
        if record.rank in run.expect_crash and "call" in record.phases and record.passed_so_far
    )
    if not ranks:
        return ()
    line = f"{name_ranks(ranks)} finished, although expect_crash={sorted(run.expect_crash)}"
    advice = "A rank that it names must die in the body of the test, by a signal or by exiting."
    return (Cause(ranks, "call", line, line, advice),)


def _stranded_in_test(record: RankRecord) -> bool:
    return any(
        done.error and done.error.stranded
        for done in record.phases.values()
        if done.phase in ("setup", "call")
    )


def _faults(run: Run) -> Iterator[_Fault]:
    for record in run.ranks:
        for done in record.phases.values():
            if done.outcome == "failed":
                yield _Fault(record, done.phase, done, done.xfail is not None)
        if run.crashed(record):
            yield _Fault(record, record.phase, None, run.failure_expected)


def _death(record: RankRecord, expected: bool = False) -> str:
    assert record.exited is not None
    code = record.exited.code
    if record.exited.lost:
        return record.exited.lost
    if code >= 0:
        early = "" if record.phase == "exit" else " before the test ended"
        return f"exited with code {code}{early}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGKILL" and not expected:
        return "killed by SIGKILL (out of memory?)"
    return f"killed by {name}"


def _causes(faults: Sequence[_Fault]) -> tuple[Cause, ...]:
    def place(fault: _Fault) -> object:
        error = fault.done.error if fault.done else None
        if error is None:
            return fault.phase, _death(fault.record), at(fault.record.stack)
        return fault.phase, error.name, tuple(own_frames(error.frames))

    def urgency(same_place: list[_Fault]) -> tuple[bool, int]:
        expected = all(fault.expected for fault in same_place)
        return expected, min(fault.record.trouble_order or 0 for fault in same_place)

    causes = []
    for same_place in sorted(grouped(faults, place), key=urgency):
        alike = grouped(
            same_place, lambda fault: (without_addresses(fault.message), fault.expected)
        )
        # A failure that no xfail covers must lead, or the test would pass for expected.
        alike.sort(key=lambda same: urgency(same)[0])
        causes += [_cause(alike[0]), *(_cause(same, alike[0][0].message) for same in alike[1:])]
    return tuple(causes)


def _cause(same: Sequence[_Fault], lead: str | None = None) -> Cause:
    """`lead` is the message of a failure at the same line, whose traceback is shown."""
    fault = same[0]
    ranks = tuple(other.record.rank for other in same)
    who = name_ranks(ranks)
    error = fault.done.error if fault.done else None
    if error is None:
        record = fault.record
        line = f"{who}: {_death(record)}{_DURING[fault.phase]}{at(record.stack)}"
        line += _limit(line + record.last_stderr[-_LAST_ERROR:])
        return Cause(ranks, fault.phase, line, line, format_stack(record.stack))
    summary = f"{who}: {error.message}"
    if lead is not None:
        lines = error.message.splitlines()
        known = without_addresses(lead).splitlines()
        news = next((line for line in lines if without_addresses(line) not in known), lines[0])
        heading = f"{who} failed at the same line: {news.strip()}"
        return Cause(ranks, fault.phase, summary, heading, "", fault.done)
    heading = f"{who} failed{_DURING[fault.phase]}{at(error.frames)}{_limit(error.message)}"
    return Cause(ranks, fault.phase, summary, heading, error.text, fault.done)


def _limit(error: str) -> str:
    return f"; {reason}" if (reason := limits.explain(error)) else ""


def _from_finding(finding: Finding) -> Cause:
    return Cause(finding.ranks, "call", finding.summary, finding.summary, finding.text)


def _by_backend(cause: Cause) -> bool:
    frames = own_frames(cause.done.error.frames) if cause.done and cause.done.error else []
    return bool(frames) and "/torch/distributed/" in frames[-1].file


def _timeout(run: Run) -> Cause:
    # Ranks that wait for peers are rarely the ones at fault.
    running = sorted((r for r in run.ranks if r.stopped), key=lambda record: record.waiting)
    clauses, lines = [], []
    for same in grouped(running, lambda r: (r.phase, r.waiting, format_stack(r.stack))):
        record = same[0]
        doing = "waiting for peers" if record.waiting else "still running"
        who = name_ranks(other.rank for other in same)
        clauses.append(f"{who} {doing}{_DURING[record.phase]}{at(record.stack)}")
        lines += [f"{clauses[-1]}:", format_stack(record.stack) or "  (no frames of the test)"]
    others = (r for r in run.ranks if not r.stopped and not run.died_as_expected(r))
    for same in grouped(others, _ending):
        lines.append(f"{name_ranks(record.rank for record in same)} had {_ending(same[0])}.")
    summary = f"{run.timed_out}: {clauses[0] if clauses else 'all ranks had ended'}"
    phase = running[0].phase if running else "call"
    return Cause(tuple(r.rank for r in running), phase, summary, summary, "\n".join(lines))


def _ending(record: RankRecord) -> str:
    for done in record.phases.values():
        if done.outcome == "skipped":
            return f"skipped ({done.reason})"
    return "failed" if record.failed or record.crashed else "finished"


def _unfinished(run: Run) -> str:
    """The ranks that never reached the end of the test, through no fault or wish of their own."""
    cut = [
        record
        for record in run.ranks
        if _stranded_in_test(record)
        or (record.stopped and record.passed_so_far and record.phase in ("setup", "call"))
    ]
    if not cut:
        return ""
    errors = (done.error.frames for done in cut[0].phases.values() if done.error)
    place = at(next(errors, cut[0].stack))
    return f" ({name_ranks(record.rank for record in cut)} stopped unfinished{place})"


def _notes(run: Run, faults: Sequence[_Fault], causes: Sequence[Cause]) -> tuple[str, ...]:
    named = {rank for cause in causes for rank in cause.ranks}
    lines: dict[int, str] = {}
    for fault in faults:
        if fault.by_watchdog:
            lines.setdefault(fault.record.rank, "waited until NCCL's watchdog ended it")
        elif fault.is_stranded:
            lines.setdefault(fault.record.rank, f"stranded{at(fault.frames)} when a peer went away")
    for record in run.ranks:
        if run.died_as_expected(record):
            lines[record.rank] = f"{_death(record, expected=True)}{at(record.stack)}, as expected"
        elif record.stopped and record.rank not in lines:
            doing = "stranded" if record.waiting else "stopped"
            lines[record.rank] = f"{doing}{_DURING[record.phase]}{at(record.stack)}"
    others = grouped(sorted(lines.keys() - named), lines.__getitem__)
    notes = [f"{name_ranks(same)}: {lines[same[0]]}" for same in others]
    backend_error = run.ledger and run.ledger.saw_error and not any(f.is_stranded for f in faults)
    if run.ledger and run.ledger.positions and (run.timed_out or backend_error):
        notes.append(call_reports.last_calls(run.ledger, range(len(run.ranks))))
    return tuple(notes)


def _skip(skips: Sequence[tuple[RankRecord, PhaseDone]], run: Run) -> Verdict:
    done = skips[0][1]
    said = without_addresses(done.reason)
    ranks = tuple(r.rank for r, other in skips if without_addresses(other.reason) == said)
    reason = done.reason if len(ranks) == len(run.ranks) else f"{name_ranks(ranks)}: {done.reason}"
    reason += _unfinished(run)
    phase: Phase = "setup" if done.phase == "setup" else "call"
    return Verdict("skipped", phase, (Cause(ranks, done.phase, reason, reason, "", done),))
