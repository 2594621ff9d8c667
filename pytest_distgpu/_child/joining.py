"""Makes a child a rank of a job when it opens a default group, and starts the check there."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .._check import c10d_private, call_log, groups, kernels
from .._check.terms import Terms
from .._core import notices, simulation
from . import connection, usage
from .connection import Connection
from .messages import Destroyed, Opened

# A wait with a shorter limit, in seconds, is left to run out, since the program may expect that.
PATIENCE = 30.0
# Those whose ranks are processes that really exchange data. torch picks one for "undefined".
_BACKENDS = ("nccl", "gloo", "undefined")

_joined_by: Connection | None = None


def install(connect: Callable[[int], Connection | None]) -> None:
    """`connect` is given the size of a new default group, and returns None to leave it alone."""
    c10d: Any = sys.modules[c10d_private.C10D]
    make_group, set_default = c10d._new_process_group_helper, c10d._update_default_pg

    @functools.wraps(make_group)
    def making_group(
        size: int, rank: int, ranks: Any, backend: Any, store: Any, *args: Any, **options: Any
    ) -> Any:
        __tracebackhide__ = True
        is_real = any(name in str(backend) for name in _BACKENDS)
        if not c10d.is_initialized() and is_real and (watcher := connect(size)):
            _join(watcher, rank, size, store)
        return make_group(size, rank, ranks, backend, store, *args, **options)

    @functools.wraps(set_default)
    def setting_default(group: Any) -> None:
        set_default(group)
        if group is None:
            _leave()

    c10d._new_process_group_helper, c10d._update_default_pg = making_group, setting_default


def _join(watcher: Connection, rank: int, size: int, store: Any) -> None:
    global _joined_by
    given = simulation.current
    assert given is not None
    # The first rank to come names the job. Nobody waits, so a member that is no child does no harm.
    # torchrun keeps its store when it restarts its workers.
    key = f"distgpu/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    job = store.compare_set(key, "", os.urandom(8).hex()).decode()
    log = f"{given.directory}/calls-{os.urandom(8).hex()}" if given.check else ""
    terms = Terms(rank, size, PATIENCE, given.strict, False, given.allow_races_in)
    groups.name_afresh()
    call_log.open_log(log or None, terms)
    if given.check:
        kernels.attach()
    if kernels.unavailable:
        notices.add(f"collectives are not checked on this torch ({kernels.unavailable})")
    elif given.measure:
        usage.count_calls()
    watcher.send(Opened(job, rank, size, log))
    _joined_by = watcher


def withdraw() -> None:
    """Ends this process's part in a job, and its connection, although it lives on."""
    if _joined_by:
        call_log.leave_out("the pytest process stayed in the group of its children after a test")
    _leave()
    connection.disconnect()


def _leave() -> None:
    global _joined_by
    if _joined_by and _joined_by is connection.current:  # not in a fork
        call_log.end()
        _joined_by.send(Destroyed(in_handler=sys.exc_info()[1] is not None))
    _joined_by = None
