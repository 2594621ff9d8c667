"""Everything that one of our processes says to another.

The *supervisor* is the process that wants ranks: pytest, or the caller of `run()`. It asks a
*template* to fork them, then talks to each *rank* directly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from .environment import ProcessEnv, Read, StoreAddress

Phase = Literal["setup", "call", "teardown", "exit"]
Outcome = Literal["passed", "failed", "skipped"]
Stream = Literal["stdout", "stderr", "log"]
# What a template does when loading reads one of torchrun's variables: give the step up, serve only
# ranks with the same value from then on, or nothing, since its ranks get no such variables.
RankReadRule = Literal["refuse", "keep", "ignore"]
PHASES: tuple[Phase, ...] = ("setup", "call", "teardown", "exit")

# A rank writes this to both streams between phases, so that output lands in the right one.
PHASE_MARK = b"\0distgpu:phase\0"


class LoadStep(Protocol):
    """Loading that ranks need, and that a template does for them when that is safe."""

    @property
    def key(self) -> str:
        """Identifies the step, and names it in the summary."""

    def run(self) -> None: ...


# Supervisor to template.


@dataclass(frozen=True)
class Fork:
    """Comes with four descriptors: control, watch, stdout, stderr."""

    token: int
    hash_seed: int | None  # with one, the rank becomes a new interpreter


@dataclass(frozen=True)
class ForkTemplate:
    """Asks for a fork that is a template too. Comes with two descriptors: socket, stderr."""

    directory: str


@dataclass(frozen=True)
class Signal:
    token: int
    number: int


@dataclass(frozen=True)
class Sweep:
    """Kill what ended ranks left running."""


@dataclass(frozen=True)
class Prepare:
    """Asks the template to run a step."""

    step: LoadStep
    process_env: ProcessEnv
    trial: bool  # try it in a throw-away fork first
    rank_reads: RankReadRule
    rank_readers: dict[str, Read]  # modules that are known to read the rank
    gpus: int  # the answer for code that counts them, since asking the driver would spoil it
    timeout: float
    seeded: bool = False  # other templates run it too, and must draw the same numbers


# Template to supervisor.


@dataclass(frozen=True)
class Forked:
    token: int
    pid: int


@dataclass(frozen=True)
class Reaped:
    token: int
    code: int


@dataclass(frozen=True)
class Hazard:
    """Why a template cannot run a step for its ranks."""

    text: str
    variable: str = ""  # it read this one, so a template for each value could
    opener: str = ""  # the package or file that opened a process group


@dataclass(frozen=True)
class Prepared:
    """What came of a step, as far as it got."""

    hazard: Hazard | None = None
    spoiled: bool = False  # the template itself met the hazard, and must go
    imported: tuple[str, ...] = ()
    read: frozenset[str] = frozenset()  # environment variables
    rank_readers: dict[str, Read] = field(default_factory=dict)


# Supervisor to rank.


@dataclass(frozen=True)
class Connect:
    """Has a rank that waits for a job connect to its peers. Answered with Connected."""

    rank: int
    world_size: int
    store: str
    process_env: ProcessEnv
    timeout: float


@dataclass(frozen=True)
class Start:
    """Gives a waiting rank its place and its job."""

    rank: int
    local_rank: int
    node: int
    must_crash: bool  # the test expects this rank to die
    world_size: int
    device: str
    backend: str
    import_torch: LoadStep
    before_job: Callable[[], None] | None  # see `Hardware`
    threads: int
    seed: str
    timeout: float
    check: bool
    strict: bool | None
    stands_for_nccl: bool
    allow_races_in: tuple[str, ...]
    jitter: int | None
    reuse: bool
    directory: str
    store: StoreAddress | None
    process_env: ProcessEnv
    coverage: str | None  # JSON options
    steps: tuple[LoadStep, ...]
    job: bytes  # a pickled Job, which may need the steps to have run


@dataclass(frozen=True)
class Release:
    """A finished rank may close its group and exit."""


@dataclass(frozen=True)
class Probe:
    """Asks for a Snapshot."""

    last: bool = False  # the rank is about to be killed: save what it measured


@dataclass(frozen=True)
class DumpStack:
    """Asks for a Stack by signal, which works when the rank cannot run Python."""


@dataclass(frozen=True)
class Interrupt:
    """Passes Ctrl-C on, by signal."""


@dataclass(frozen=True)
class Kill:
    pass


@dataclass(frozen=True)
class FixtureValue:
    value: bytes | None
    error: str = ""
    skip: bool = False


@dataclass(frozen=True)
class Terminal:
    """If granted, comes with descriptors for stdin and stdout."""

    granted: bool


@dataclass(frozen=True)
class Votes:
    values: tuple[str, ...]


# Rank to supervisor.


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    name: str


@dataclass(frozen=True)
class Error:
    """An exception, as plain data."""

    module: str
    name: str
    message: str
    text: str
    frames: tuple[Frame, ...] = ()
    stranded: bool = False  # it came only of another rank's going away
    exit_code: int | None = None  # of a SystemExit


@dataclass(frozen=True)
class Connected:
    pass


@dataclass(frozen=True)
class Imported:
    """What a rank imported because its template lacked it."""

    torch_modules: tuple[str, ...]
    slow: tuple[str, ...]  # installed modules that took long


@dataclass(frozen=True)
class Started:
    """torch and the tests are imported: the test's clock may run."""

    unchecked: str | None = None  # why the collective check could not attach


@dataclass(frozen=True)
class PhaseDone:
    """How one phase of the job ended in one rank."""

    phase: Phase
    outcome: Outcome
    duration: float = 0.0
    error: Error | None = None
    reason: str = ""  # of a skip
    xfail: str | None = None  # the reason, if this rank was expected to fail
    strict: bool = False  # passing in spite of `xfail` is a failure
    report: str | None = None  # pytest's report as JSON, when it holds anything
    value: bytes | None = None  # what a function returned


@dataclass(frozen=True)
class Finished:
    """The job is over. The rank waits, so that its sockets outlive its peers' last calls."""

    exit_code: int = 0
    reusable: bool = False
    has_group: bool = False


@dataclass(frozen=True)
class Closing:
    """All that is the test's has ended. What is left is our own closing of the group."""


@dataclass(frozen=True)
class StrayError:
    """An exception that nothing could catch: in a thread, or else an unraisable one."""

    in_thread: bool
    title: str
    error: Error


@dataclass(frozen=True)
class Subtest:
    title: str
    report: str
    failed: bool = False


@dataclass(frozen=True)
class Warned:
    module: str
    category: str
    message: str
    file: str
    line: int


@dataclass(frozen=True)
class Note:
    """A line for the terminal, or for pytest's log file."""

    text: str
    to_file: bool = False


@dataclass(frozen=True)
class Notice:
    """A line for the terminal summary, from `notices.add`."""

    text: str


@dataclass(frozen=True)
class FixtureShown:
    """A line for `--setup-show`."""

    text: str
    teardown: bool


@dataclass(frozen=True)
class Covered:
    data: str  # JSON


@dataclass(frozen=True)
class WantFixture:
    name: str
    depth: int


@dataclass(frozen=True)
class WantTerminal:
    post_mortem: bool


@dataclass(frozen=True)
class LeftTerminal:
    quit: bool


@dataclass(frozen=True)
class Vote:
    """Answered with Votes once every rank has sent one."""

    value: str


# The wait of a blocking call, a wait for a handle, the backend's operator itself, the connecting
# of a new group, or other code of torch.distributed that may wait for its store.
Within = Literal["call", "handle", "operator", "new_group", "store", "other"]


@dataclass(frozen=True)
class Snapshot:
    stack: tuple[Frame, ...]
    cpu: float  # seconds used so far
    runnable: bool  # some thread has, or waits for, a core
    waiting: bool  # every thread that could communicate is in an untimed wait for peers
    timeouts: tuple[tuple[str, float], ...]  # seconds, by group
    within: Within = "other"  # what the thread of `stack` stands in
    timed: bool = False  # some thread waits for peers, with a limit below the test's timeout
    alone: bool = False  # no thread but the test's own could start a call


# What the launcher sees of a rank from outside.


@dataclass(frozen=True)
class Output:
    stream: Stream
    phase: Phase
    data: bytes


@dataclass(frozen=True)
class Logged:
    """Whole lines of the rank's collective log."""

    text: str


@dataclass(frozen=True)
class Stack:
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Exited:
    code: int
    lost: str = ""  # why, when the code says nothing: its node or template went away


Event = tuple[int, object]  # a rank, and a message from or about it
