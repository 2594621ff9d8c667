"""The lines of a rank's log of collectives."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

# The first character of a line says what it is. A bare number makes the call that has that ID.
# A call's *position* is its place among the calls of its log, from 1.
LOG_DEFINE = "="  # "=ID JSON" gives a Call an ID
LOG_STRICT = "s"  # the test is strict
LOG_WAIT = "w"  # "wPOSITION": the test's thread waits, with no limit, for that call's handle
LOG_HANDLED = "h"  # "hPOSITION": its handle was seen to in another way, such as a future
LOG_BATCH_END = "]"  # the batched sends and receives before this line start together
LOG_RACE = "r"  # "rJSON": a Race
LOG_ERROR = "!"  # the backend raised
LOG_REFUSED = f"{LOG_ERROR}refused"  # the error came from the call itself, not from a wait
LOG_ENDED = "x"  # the rank failed or skipped: what follows is clean-up
LOG_UNKNOWN = "?"  # "?WHY": a call was left out of the log

# The `via` of calls that are compared like any other, but are no part of the program under test.
QUIET = "assert_replicated"

ON_GPU = "/gpu"  # ends a group's name in the calls that go to its GPU backend
POINT_TO_POINT = ("send", "recv")
NEW_GROUP = "new_group"  # as an op; its `group` is torch's name for the group that it makes

Place = tuple[str, int]  # a file and a line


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
    garbled: str = ""  # the layout for which gloo gives a wrong result
    refused: str = ""  # under strict, what NCCL would raise for
    blocking: bool = True
    batched: bool = False  # a send or receive of batch_isend_irecv()
    watched: bool = False  # its handle went to code outside torch, which must wait for it
    by_torch: bool = False  # one of torch's libraries made it
    background: bool = False  # from a thread other than the test's or autograd's
    nccl: bool = False  # it goes to NCCL or, under strict, to gloo in NCCL's place
    eager: bool = False  # NCCL connected its group at once, and uses that for all its calls
    on_both: bool = False  # a barrier on gloo, in a group that also has a GPU backend
    timeout: float | None = None
    label: str = ""  # the group's name in its mesh, or its `group_desc`
    file: str = ""
    line: int = 0
    callers: tuple[Place, ...] = ()  # the user's frames around that line, outermost first
    via: str = ""  # the library function that the user's line called
    handling: str = ""  # the exception in flight, in an `except` or `finally` block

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


@dataclass(frozen=True)
class Race:
    """An access to a tensor of an async call that has not been waited for."""

    call: Call
    role: str  # of the tensor in the call: "input" or "output"
    verb: str  # "reads", "writes" or "frees"
    op: str
    place: Place
    via: str


def encode(value: Call | Race) -> str:
    """The fields that differ from their defaults, as one line."""

    def fields(item: Any) -> dict[str, Any]:
        return {k: v for k, v in vars(item).items() if v != getattr(type(item), k, NotImplemented)}

    return json.dumps(value, default=fields)


def decode_call(text: str) -> Call:
    return Call(**_tuples(json.loads(text)))


def decode_race(text: str) -> Race:
    fields = _tuples(json.loads(text))
    return Race(Call(**fields.pop("call")), **fields)


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
