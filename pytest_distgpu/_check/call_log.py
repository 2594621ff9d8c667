"""A rank's log of collectives: a file that the supervisor reads, written before each call."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from io import FileIO
from types import FrameType
from typing import Any

from .._core import procfs
from .._core.messages import Start
from . import call_sites, calls, groups
from .log_format import (
    LOG_DEFINE,
    LOG_ENDED,
    LOG_STRICT,
    LOG_UNKNOWN,
    Call,
    Entry,
    encode,
)
from .signatures import Operator

_KNOWN_CALLS = 4096  # bounds memory here and in the supervisor

test_timeout = math.inf
strict = False
_file: FileIO | None = None
_position = 0
_known: dict[Any, tuple[Call, bytes]] = {}
_lock = threading.RLock()


def begin(start: Start) -> None:
    """Opens the log of a new test."""
    global _file, _position, test_timeout, strict
    _known.clear()
    groups.place = start.rank, start.world_size
    _position, test_timeout, strict = 0, start.timeout, start.strict
    end()
    if start.check:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        _file = FileIO(os.open(f"{start.directory}/calls-{start.rank}", flags, 0o600), "w")
    if strict:
        write(LOG_STRICT)


def end() -> None:
    global _file
    with _lock:
        if _file is not None:
            _file.close()
        _file = None


def _in_child() -> None:
    """Ends the log in a rank's child, which is no rank whatever groups it opens."""
    global _lock
    _lock = threading.RLock()
    end()


procfs.in_forks(_in_child)


def write(line: str) -> None:
    with _lock:
        if _file is not None:
            _file.write(f"{line}\n".encode())


def leave_out(why: str) -> None:
    """Notes that a call is missing from the log. `why` completes "not every call was checked:"."""
    write(f"{LOG_UNKNOWN}{why}")


def give_up(error: Exception) -> None:
    """Ends the log after a fault of ours. Without the call it would be out of step."""
    leave_out(f"the check failed with {call_sites.brief(error)}")
    write(LOG_ENDED)


def log(
    operator: Operator,
    group: Any,
    arguments: Sequence[Any],
    how: calls.How,
    caller: FrameType | None,
) -> Entry | None:
    """Logs a call that is about to reach the backend."""
    if _file is None:
        return None
    info = groups.known.get(id(group))
    if info is None:
        if group.size() > 1 and group.name() != "fake":
            leave_out("a group was built by hand, or holds other processes than the ranks")
        elif group.size() > 1:
            leave_out("")  # nothing is sent, so there is nothing to tell the user
        return None
    # Most calls repeat an earlier one, so the key is what is quickest to read.
    key = info.name, operator.key(arguments), call_sites.key(caller), how
    with _lock:
        if (known := _known.get(key)) is None:
            site = call_sites.locate(caller)
            known = _define(key, calls.describe(operator, info, arguments, site, how, strict))
        return _make(*known)


def log_new_group(name: str, ranks: Sequence[int], caller: FrameType) -> None:
    """Logs a `new_group()` that all ranks must make. `name` is torch's for the group."""
    if _file and (world := groups.world()):
        with _lock:
            _make(*_define(object(), calls.describe_new_group(world, name, ranks, caller)))


def _define(key: object, call: Call) -> tuple[Call, bytes]:
    if len(_known) == _KNOWN_CALLS:
        _known.clear()
    number = len(_known)
    write(f"{LOG_DEFINE}{number} {encode(call)}")
    _known[key] = call, f"{number}\n".encode()
    return _known[key]


def _make(call: Call, line: bytes) -> Entry:
    global _position
    _position += 1
    if _file is not None:
        _file.write(line)
    return Entry(groups.place[0], call, _position)
