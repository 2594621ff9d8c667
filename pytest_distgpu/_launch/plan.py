"""What a launch is asked for, what it may ask of its caller, and what it gives back."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._core.messages import Event, FixtureValue, Note, Step, Stream, WantFixture
from .._verdict.output import Captured
from .._verdict.records import Run
from .devices.choice import Placement


@dataclass(frozen=True)
class Plan:
    name: str  # seeds the ranks, and names the holder of leases
    world_size: int
    placement: Placement
    job: bytes
    timeout: float
    check: bool
    steps: tuple[Step, ...] = ()  # each needs those before it
    ranked: bool = True  # ranks get torchrun's variables
    reuse: bool = False
    exits_expected: bool = False
    outlast_skips: bool = False  # ranks run on after a peer's skip, unless they wait for it
    wants_group: bool = False  # it may be given ranks whose group is open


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


class Ranks(Protocol):
    """A set of started ranks, on this machine or on several."""

    def poll(self, timeout: float) -> list[Event]:
        """What has happened since the last call. A rank's Exited is its last event."""

    def send(self, rank: int, message: object, fds: Sequence[int] = ()) -> None: ...


@dataclass
class Result:
    run: Run
    output: Captured = field(default_factory=Captured)
    extras: list[Event] = field(default_factory=list)  # subtests and warnings
    notices: list[str] = field(default_factory=list)  # for the summary
    quit: bool = False  # the user left the debugger with `q`
