"""The lines of a rank's log of collectives."""

from __future__ import annotations

from dataclasses import dataclass

# The collective log, one line each: "=ID JSON" defines a Call, "ID" makes it, and:
LOG_ERROR = "!"  # the backend raised
LOG_REFUSED = f"{LOG_ERROR}refused"  # the error came from the call itself, not from a wait
LOG_ENDED = "x"  # the rank failed or skipped: what follows is clean-up
LOG_UNKNOWN = "?"  # a call on a group whose members we cannot name

# The `via` of calls that are compared like any other, but are no part of the program under test.
QUIET = "assert_replicated"

ON_GPU = "/gpu"  # ends a group's name in the calls that go to its GPU backend


@dataclass(frozen=True)
class Call:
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
    blocking: bool = True
    timeout: float | None = None
    file: str = ""
    line: int = 0
    via: str = ""  # the library function that the user's line called
    handling: str = ""  # the exception in flight, in an `except` or `finally` block
