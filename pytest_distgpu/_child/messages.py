"""What a child says to the watcher, beside the messages that it shares with the launcher's ranks.

Those are `Snapshot` and `Notice`. A race that is in no log comes as a `Finding`. The watcher sends
`Probe` and `Release`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass


@contextlib.contextmanager
def socket_path(directory: str) -> Iterator[str]:
    """A path to the watcher's socket that fits in a socket's address, however deep it lies."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/socket"
    finally:
        os.close(fd)


@dataclass(frozen=True)
class Hello:
    """Comes with a pipe that closes when the child ends. It holds the exit status, if any."""

    owner: str


@dataclass(frozen=True)
class Opened:
    """The child opens a default group. All members of that group give the same `job`."""

    job: str
    rank: int
    world_size: int
    log: str  # the path of its log of collectives, or "" with the check off


@dataclass(frozen=True)
class Destroyed:
    """The child has destroyed its default group, and so makes no more calls in that job."""

    in_handler: bool  # of an exception


@dataclass(frozen=True)
class Unsupported:
    """The child has met something that cannot be simulated."""

    reason: str


@dataclass(frozen=True)
class Usage:
    """What the child has used so far."""

    calls: dict[str, tuple[int, int]]  # how many, and their bytes, by kind
    peaks: dict[int, int]  # bytes, by the machine's index of the GPU


@dataclass(frozen=True)
class Exiting:
    """Answered with `Release`."""
