"""Recognises an error that comes of the machine's limits, and says how to lift the limit."""

from __future__ import annotations

import errno
import os
import tempfile

from .errors import BadInput

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# EAGAIN has other meanings, so it counts only where we know that a fork gave it.
NO_FORK = "a process could not be started"
_NO_THREADS = (NO_FORK, "can't start new thread", "Thread creation failed", "pthread_create")


def explain(error: str) -> str | None:
    """The limit that an error's text speaks of, with the fix. C++ libraries give only text."""
    import resource  # here, so that this module can be imported on Windows

    def says(numbers: tuple[int, ...]) -> bool:
        return any(os.strerror(number) in error for number in numbers)

    if says(_FULL_DISK) or "No usable temporary directory" in error:
        return (
            f"a disk is full: free some space, or if it is that of {tempfile.tempdir or '/tmp'}, "
            "set TMPDIR to a directory on another"
        )
    if says(_NO_DESCRIPTORS):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"the limit of {limit} open files is reached: "
            "raise it with `ulimit -n`, or use fewer ranks"
        )
    if any(words in error for words in _NO_THREADS):
        return (
            "the limit on processes and threads, or on memory, is reached: raise it with "
            "`ulimit -u` or the container's --pids-limit, or use fewer ranks"
        )
    return None


def can_open(count: int) -> bool:
    """Whether this process is that many descriptors short of its limit."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or len(os.listdir("/dev/fd")) + count <= limit


def refusal(error: OSError) -> BadInput | None:
    """What to raise in place of an error that came of starting ranks, if a limit caused it."""
    no_fork = error.errno in (errno.EAGAIN, errno.ENOMEM)
    reason = explain(NO_FORK if no_fork else str(error))
    return BadInput(f"{reason} ({error})") if reason else None
