"""What a launch is asked for, what it may ask of its caller, and what it gives back."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._check.ledger import Ledger
from .._core.messages import Event, FixtureValue, LoadStep, Note, Stream, WantFixture
from .._core.policy import Policy
from .._core.settings import Keywords, Settings
from .._rank.context import Job
from .._rank.steps import ImportLibrary
from .._verdict.output import KEPT, Captured
from .._verdict.records import RankRecord, Run
from .devices import hardware
from .devices.choice import Placement
from .template.route import StartRoute


@dataclass(frozen=True)
class LaunchPlan:
    """One job, and how its ranks are to be started and watched."""

    name: str  # seeds the ranks, and names the holder of leases
    world_size: int
    placement: Placement
    job: bytes
    timeout: float
    check: bool
    strict: bool | None = None  # as in `Terms`
    policy: Policy = field(default_factory=Policy)
    steps: tuple[LoadStep, ...] = ()  # each needs those before it
    libraries: tuple[ImportLibrary, ...] = ()  # a template may import these ahead of the job
    before_job: Callable[[], None] | None = None  # each rank calls it; see `Hardware`
    reuse: bool = False
    wants_group: bool = False  # it may be given ranks whose group is open
    nodes: tuple[int, ...] = ()  # the ranks of each node that this machine is to play
    expect_crash: frozenset[int] = frozenset()
    failure_expected: bool = False  # an xfail mark covers a crash, a hang or a mismatch
    next_world_size: int = 0  # of the launch after this one, whose ranks can be forked early
    output_limit: int = KEPT  # bytes kept at each end of each stream

    @classmethod
    def of(
        cls,
        name: str,
        world_size: int,
        placement: Placement,
        job: Job,
        keywords: Keywords,
        settings: Settings,
    ) -> LaunchPlan:
        """The plan that a test's keywords and the run's options add up to."""
        # A test that asks to be strict is checked even under --distgpu-no-check.
        check = keywords.strict or (keywords.check is not False and not settings.no_check)
        strict = keywords.strict
        if not check:
            strict = False
        elif strict is None and settings.strict:
            strict = True
        return cls(
            name,
            world_size,
            placement,
            pickle.dumps(job),
            timeout=keywords.timeout or settings.seconds,
            check=check,
            strict=strict,
            before_job=hardware.current.before_job(keywords, settings),
            nodes=keywords.ranks_per_node(world_size),
            expect_crash=keywords.crashing_ranks(world_size),
        )


class Host:
    """The caller's side of a launch. This one serves `run()`."""

    def fixture(self, wanted: WantFixture) -> FixtureValue:
        return FixtureValue(None, "there are no fixtures here")

    def lend_terminal(self) -> Sequence[int] | None:
        """Descriptors for stdin and stdout, if there is a terminal to lend."""
        return (0, 1) if os.isatty(0) else None

    def reclaim_terminal(self) -> None:
        pass

    def output(self, rank: int, stream: Stream, data: bytes) -> None:
        pass

    def note(self, rank: int | None, note: Note) -> None:
        print(note.text, file=sys.stderr)


class RankSet(Protocol):
    """A set of started ranks, on this machine or on several."""

    def poll(self, timeout: float) -> list[Event]:
        """What has happened since the last call. A rank's Exited is its last event."""

    def send(self, rank: int, message: object, fds: Sequence[int] = ()) -> None: ...


@dataclass
class Result:
    """All that came of a launch."""

    run: Run
    output: Captured
    route: StartRoute | None = None  # None if no rank ran on this machine
    extras: list[Event] = field(default_factory=list)  # subtests and warnings
    summary_lines: list[str] = field(default_factory=list)  # as `_plugin/summary.py` takes them
    quit: bool = False  # the user left the debugger with `q`

    @classmethod
    def empty(cls, plan: LaunchPlan) -> Result:
        """The result before any rank has said anything."""
        records = [RankRecord(rank) for rank in range(plan.world_size)]
        run = Run(
            records,
            Ledger() if plan.check else None,
            policy=plan.policy,
            expect_crash=plan.expect_crash,
            failure_expected=plan.failure_expected,
        )
        return cls(run, Captured(plan.output_limit))
