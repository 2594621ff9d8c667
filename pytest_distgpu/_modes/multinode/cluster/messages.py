"""Everything that one node says to another. Nothing else is encoded, and nothing else decoded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ...._core import messages as ranks
from ...._core.environment import NodeLayout
from ...._launch.devices.choice import Placement

ToRank = ranks.Release | ranks.Probe | ranks.DumpStack | ranks.Interrupt | ranks.Kill | ranks.Votes
FromRank = (
    ranks.Started
    | ranks.PhaseDone
    | ranks.Finished
    | ranks.Subtest
    | ranks.Warned
    | ranks.Note
    | ranks.Notice
    | ranks.FixtureShown
    | ranks.Closing
    | ranks.StrayError
    | ranks.Covered
    | ranks.Vote
    | ranks.Snapshot
    | ranks.Output
    | ranks.Logged
    | ranks.Stack
    | ranks.Exited
)


@dataclass(frozen=True)
class Machine:
    host: str
    address: str  # by which other nodes reach it
    gpus: tuple[str, ...]  # their keys
    backends: tuple[str, ...]
    asan: bool


# Follower to leader.


@dataclass(frozen=True)
class NodeHello:
    machine: Machine
    settings: tuple[tuple[str, str], ...]
    tests: tuple[str, ...]
    errors: tuple[tuple[str, str], ...]  # of collection: where, and what


@dataclass(frozen=True)
class Ready:
    """The test is set up."""

    port: int  # free on this node, and kept so until the job ends


@dataclass(frozen=True)
class Running:
    """The node has its GPUs, and its ranks have their job."""


@dataclass(frozen=True)
class Declined:
    """In place of Ready or Running, or of the ranks' remaining messages."""

    kind: Literal["skipped", "refused", "failed"]
    text: str


@dataclass(frozen=True)
class TornDown:
    """The last answer to each Assign and Advance."""

    error: str = ""


# Leader to follower.


@dataclass(frozen=True)
class Welcome:
    machines: tuple[Machine, ...]


@dataclass(frozen=True)
class Assign:
    test: str
    next_test: str | None
    world_size: int


@dataclass(frozen=True)
class Go:
    layout: NodeLayout
    placement: Placement  # with this node's number of GPUs
    timeout: float


@dataclass(frozen=True)
class EndJob:
    pass


@dataclass(frozen=True)
class Advance:
    """The run has left a class, module or package: its fixtures end on idle nodes too."""

    next_test: str | None


# Both ways.


@dataclass(frozen=True)
class Relayed:
    rank: int
    message: ToRank | FromRank


@dataclass(frozen=True)
class Goodbye:
    status: int
    reason: str = ""


Message = (
    (NodeHello | Ready | Running | Declined | TornDown | ranks.Note)
    | (Welcome | Assign | Go | EndJob | Advance)
    | (Relayed | Goodbye)
)
