"""What is known of a launch once its ranks have ended."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._check.ledger import Ledger, Unmatched
from .._core.messages import PHASES, Exited, Finished, Frame, Phase, PhaseDone
from .._core.policy import Policy


@dataclass
class RankRecord:
    """What one rank reported, and how it ended."""

    rank: int
    phases: dict[Phase, PhaseDone] = field(default_factory=dict)
    finished: Finished | None = None
    exited: Exited | None = None
    stopped: bool = False  # we killed it
    abandoned: bool = False  # we killed it after the test, as our closing of its group hung
    kept: bool = False  # it lives on for the next test
    waiting: bool = False  # when last seen, it was waiting for peers
    stack: tuple[Frame, ...] = ()
    last_stderr: str = ""
    trouble_order: int | None = None  # 0 for the first rank that failed, skipped or died

    @property
    def phase(self) -> Phase:
        """The phase that it was in at its end."""
        if self.finished or "teardown" in self.phases:
            return "exit"
        if "setup" in self.phases and self.phases["setup"].outcome != "passed":
            return "teardown"
        return next(phase for phase in PHASES if phase not in self.phases)

    @property
    def crashed(self) -> bool:
        """Whether it exited without having said that it was done, whatever its exit code."""
        if self.exited is None or self.stopped or self.abandoned:
            return False
        said_so = self.finished is not None and "exit" in self.phases
        return not (said_so and self.finished and self.exited.code == self.finished.exit_code)

    @property
    def failed(self) -> bool:
        return any(done.outcome == "failed" for done in self.phases.values())

    @property
    def passed_so_far(self) -> bool:
        return all(done.outcome == "passed" for done in self.phases.values())


@dataclass
class Run:
    """The records of all ranks of one launch, which is all that a verdict rests on."""

    ranks: list[RankRecord]
    ledger: Ledger | None  # None with the check off
    elapsed: float = 0.0
    timed_out: str | None = None  # for example "timed out after 2 s"
    deadlock: dict[int, Unmatched] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    expect_crash: frozenset[int] = frozenset()
    failure_expected: bool = False  # an xfail mark covers a crash, a hang or a mismatch

    def crashed(self, record: RankRecord) -> bool:
        """Whether the rank died in a way that is a fault."""
        excused = self.policy.exit_is_no_fault and record.exited and not record.exited.lost
        return record.crashed and not excused and not self.died_as_expected(record)

    def died_as_expected(self, record: RankRecord) -> bool:
        """Whether `expect_crash` names the rank, and it died by itself in the body of the test."""
        early = record.crashed and record.phase == "call"
        lost = record.exited is not None and record.exited.lost
        return record.rank in self.expect_crash and early and not lost

    def completed(self, record: RankRecord) -> bool:
        """Whether the rank came to its own end."""
        if record.exited and not record.stopped and self.policy.exit_is_no_fault:
            return True
        ended = record.kept or (record.exited is not None and not record.stopped)
        return ended and record.finished is not None and "teardown" in record.phases
