"""The lines of a rank's log of collectives."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# The first character of a line says what it is. A bare number makes the call that has that ID.
# A call's *position* is its place among the calls of its log, from 1.
LOG_DEFINE = "="  # "=ID JSON" gives a Call an ID
LOG_STRICT = "s"  # the test has not opted out of NCCL's rules
# "wPOSITION", or on a GPU "wPOSITION STREAM": the test waits for that call's handle, with no limit.
LOG_WAIT = "w"
LOG_HANDLED = "h"  # "hPOSITION": its handle was seen to in another way, such as a future
LOG_BATCH_END = "]"  # the batched sends and receives before this line start together
LOG_RACE = "r"  # "rJSON": a Race
LOG_ERROR = "!"  # "!POSITION": a wait for that call raised; a bare "!" if the call is not known
LOG_REFUSED = "^"  # "^POSITION": that call itself raised
LOG_ENDED = "x"  # the rank failed or skipped: what follows is clean-up
LOG_UNKNOWN = "?"  # "?WHY": a call was left out of the log

# The `via` of calls that are compared like any other, but are no part of the program under test.
QUIET = frozenset({"assert_replicated", "assert_partitioned", "assert_parity_itself"})

ON_GPU = "/gpu"  # ends a group's name in the calls that go to its GPU backend
POINT_TO_POINT = ("send", "recv")
NEW_GROUP = "new_group"  # as an op; its `group` is torch's name for the group that it makes

Place = tuple[str, int]  # a file and a line


class Line(NamedTuple):
    file: str
    number: int
    function: str


class CallFault(NamedTuple):
    """What is wrong with a call whatever the other ranks do."""

    effect: Literal["raises", "wrong data", "garbled"]  # the first two on NCCL, the last on gloo
    what: str  # the arguments at fault
    fix: str


@dataclass(frozen=True)
class Call:
    """All that is known of a call but for its tensors' values. Ranks are global ranks."""

    group: str
    members: tuple[int, ...]
    op: str
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()  # those that must agree
    reduce_op: str = ""
    root: int | None = None
    peer: int | None = None  # of a send or receive; None receives from any rank
    tag: int = 0
    sends: tuple[int, ...] = ()  # elements for each member, in an all-to-all
    receives: tuple[int, ...] = ()
    listed: tuple[int, ...] = ()  # the ranks given to new_group
    orders: tuple[str, ...] = ()  # in memory, of tensors sent as they lie; "" matches any
    fault: CallFault | None = None
    blocking: bool = True
    batched: bool = False  # a send or receive of batch_isend_irecv()
    watched: bool = False  # its handle went to code outside torch, which must wait for it
    background: bool = False  # from a thread other than the test's or autograd's
    nccl: bool = False  # it goes to NCCL or to gloo in NCCL's place
    eager: bool = False  # NCCL connected its group at once, and uses that for all its calls
    connected: bool = False  # an earlier test may have used its group, so it is no first use
    on_both: bool = False  # a barrier that is made on gloo and on NCCL
    stream: int | None = None  # the id of the current stream, for a call on a GPU
    torch_name: str = ""  # of its group, or of the one that new_group makes
    timeout: float | None = None
    label: str = ""  # the group's name in its mesh, or its `group_desc`
    file: str = ""
    line: int = 0
    callers: tuple[Place, ...] = ()  # the user's frames around that line, outermost first
    via: str = ""  # the library function that the user's line called
    inside: tuple[Line, ...] = ()  # of a watched call, the library's lines beneath that one
    maker: str = ""  # of a watched call, the module that called torch.distributed
    handling: str = ""  # the exception in flight, in an `except` or `finally` block

    @property
    def name(self) -> str:
        """The op as the user spelled it."""
        if self.op in POINT_TO_POINT and not self.blocking:
            return f"i{self.op}"
        return self.op

    @property
    def connects_later(self) -> bool:
        """Whether it is a `new_group()` whose members meet only when they first use the group."""
        return self.op == NEW_GROUP and self.nccl and not self.eager

    @property
    def on_gpu(self) -> bool:
        return self.group.endswith(ON_GPU)

    @property
    def stack(self) -> tuple[Place, ...]:
        return (*self.callers, (self.file, self.line))


class Entry(NamedTuple):
    """One rank's making of a call."""

    rank: int
    call: Call
    position: int


class Access(NamedTuple):
    """One side of a race."""

    op: str
    verb: str  # "reads", "writes" or "frees"
    lines: tuple[Line, ...]  # the user's, and then those of the libraries that it called
    via: str = ""  # the library function that the user's line called
    stream: str = ""  # its name, on simulated GPUs


@dataclass(frozen=True)
class Race:
    """Two accesses to the same memory, one of them a write, that nothing puts in order.

    Attributes:
        kind: What the later access races with: a call that had no "wait", another of the
            "streams", a copy that the "host" has not waited for, or a use of "freed" memory.
        subject: The call, or else the tensor.
        rules: Whether it ran on "gloo", on gloo as a "stand-in" for NCCL, or on a "gpu".
        notes: Further lines for the report.
    """

    kind: Literal["wait", "streams", "host", "freed"]
    earlier: Access
    later: Access
    subject: str
    rules: Literal["gloo", "stand-in", "gpu"]
    notes: tuple[str, ...] = ()


def encode(value: Call | Race) -> str:
    """The fields that differ from their defaults, as one line."""

    def fields(item: Any) -> dict[str, Any]:
        return {k: v for k, v in vars(item).items() if v != getattr(type(item), k, NotImplemented)}

    return json.dumps(value, default=fields)


def decode_call(text: str) -> Call:
    fields = _tuples(json.loads(text))
    if fault := fields.get("fault"):
        fields["fault"] = CallFault(*fault)
    fields["inside"] = tuple(Line(*line) for line in fields.get("inside", ()))
    return Call(**fields)


def decode_race(text: str) -> Race:
    fields = _tuples(json.loads(text))
    for side in ("earlier", "later"):
        access = Access(*fields[side])
        fields[side] = access._replace(lines=tuple(Line(*line) for line in access.lines))
    return Race(**fields)


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
