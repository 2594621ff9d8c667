"""A rank's log of collectives: a file that the supervisor reads, written before each call."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from io import FileIO
from types import FrameType

from .._core import procfs
from .._core.messages import Start
from . import c10d_private, call_sites, calls, groups, terms
from .log_format import (
    LOG_DEFINE,
    LOG_ENDED,
    LOG_RACE,
    LOG_STRICT,
    LOG_UNKNOWN,
    Call,
    Entry,
    Race,
    encode,
)
from .operators import Arguments
from .terms import Terms

_KNOWN_CALLS = 4096  # bounds memory here and in the supervisor

_file: FileIO | None = None
_position = 0
_known: dict[object, tuple[Call, bytes]] = {}
_lock = threading.RLock()
has_race = False  # only the first is logged


def begin(start: Start) -> None:
    """Opens the log of a rank's next test."""
    given = Terms(
        start.rank,
        start.world_size,
        start.timeout,
        start.strict,
        start.stands_for_nccl,
        start.allow_races_in,
    )
    open_log(f"{start.directory}/calls-{start.rank}" if start.check else None, given)


def open_log(path: str | None, given: Terms) -> None:
    """Has this process log its calls to a file, or with no path nowhere.

    Call it before the default group is opened, and then `kernels.attach()`.
    """
    global _file, _position, has_race
    end()
    _known.clear()
    _position, terms.current, has_race = 0, given, False
    if path is not None:
        _file = FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w")
    if not given.opted_out:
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


def log_race(race: Race) -> bool:
    """Logs a race, which then fails the test whatever it catches. Says whether there is a log."""
    global has_race
    if _file is not None and not has_race:
        has_race = True
        write(LOG_RACE + encode(race))
    return _file is not None


def leave_out(why: str) -> None:
    """Notes that a call is missing from the log. `why` completes "not every call was checked:"."""
    write(f"{LOG_UNKNOWN}{why}")


def give_up(error: Exception) -> None:
    """Ends the log after a fault of ours. Without the call it would be out of step."""
    leave_out(f"the check failed with {call_sites.brief(error)}")
    write(LOG_ENDED)


def log(arguments: Arguments, how: calls.Circumstances, caller: FrameType | None) -> Entry | None:
    """Logs a call that is about to reach the backend."""
    if _file is None:
        return None
    group = arguments.group
    info = groups.known.get(id(group))
    if info is None:
        if group.size() > 1 and group.name() != "fake":
            leave_out("a group was built by hand, or holds other processes than the ranks")
        elif group.size() > 1:
            leave_out("")  # nothing is sent, so there is nothing to tell the user
        return None
    # Most calls repeat an earlier one, so the key is what is quickest to read.
    key = info.name, arguments.key(), call_sites.key(caller), how
    with _lock:
        if (known := _known.get(key)) is None:
            site = call_sites.locate(caller)
            known = _define(key, calls.describe(arguments, info, site, how))
        return _make(*known)


def log_new_group(name: str, ranks: Sequence[int], caller: FrameType, members_only: bool) -> None:
    """Logs a `new_group()`, if all ranks must make it. `name` is torch's for the group."""
    world = groups.world()
    if _file and world and (not members_only or c10d_private.is_eager(world.group)):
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
    return Entry(terms.current.rank, call, _position)
