"""Shares GPUs and CPU slots among the processes and threads of one user on one machine."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..._core.errors import BadInput
from . import lease_table
from .lease_queue import LeaseRequest

FIRST_NOTICE = 10.0
NEXT_NOTICE = 60.0
_LOOK_AGAIN = 0.2  # only a holder that died fails to wake us

_VARIABLES = {"gpu": "DISTGPU_HELD_GPU", "cpu": "DISTGPU_HELD_CPU"}
_NOUNS = {"gpu": "GPUs", "cpu": "CPU slots"}


@dataclass(frozen=True)
class _Hold:
    ticket: str
    keys: tuple[str, ...]
    thread: int | None = None  # None: every thread of this process is inside it

    @property
    def variable(self) -> str:
        return json.dumps([self.ticket, *self.keys])


_holds: dict[str, list[_Hold]] = {pool: [] for pool in _VARIABLES}
_replaced: dict[str, str | None] = {}  # each pool's variable before this process held any


def _forget_in_child() -> None:
    for holds in _holds.values():
        holds.clear()


os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def lease(
    pool: str,
    keys: Sequence[str],
    count: int,
    holder: str,
    tell: Callable[[str], None],
    *,
    for_all_threads: bool = False,
) -> Iterator[tuple[str, ...]]:
    """Waits for `count` of `keys`, all or none, and yields them in the order of `keys`.

    Inside another lease, of this thread or of an ancestor process, it never waits and shares
    that lease's keys. With `for_all_threads` the other threads of this process are inside too.
    CPU slots only limit load, so there a nested lease may yield fewer than `count`.
    """
    keys = list(dict.fromkeys(keys))
    if not 0 <= count <= len(keys):
        raise BadInput(f"{holder} asks for {count} of {len(keys)} {_NOUNS[pool]}")
    if outer := _enclosing(pool):
        shared = [key for key in keys if key in outer.keys]
        if pool == "gpu" and len(shared) < count:
            raise BadInput(
                f"{holder} needs {count} of the GPUs that the test around it holds, and can use "
                f"{len(shared)}: mark that test gpu({count})"
            )
        yield tuple(shared[:count])
        return
    # Holders of CPU slots may wait for GPUs, so the reverse could deadlock.
    if count == 0 or (pool == "cpu" and _enclosing("gpu")):
        yield ()
        return
    ticket = lease_table.Ticket(pool, LeaseRequest(holder, os.getpid(), keys, count, time.time()))
    try:
        _wait(pool, ticket, tell)
        thread = None if for_all_threads else threading.get_ident()
        hold = _Hold(ticket.path, tuple(ticket.request.taken), thread)
        with _published(pool, hold):
            yield hold.keys
    finally:
        ticket.leave()


def inherited_variables() -> dict[str, str]:
    """The variables that put a new process inside this thread's leases."""
    return {name: hold.variable for pool, name in _VARIABLES.items() if (hold := _enclosing(pool))}


def _wait(pool: str, ticket: lease_table.Ticket, tell: Callable[[str], None]) -> None:
    began, notice = time.monotonic(), FIRST_NOTICE
    while not ticket.ask():
        if (waited := time.monotonic() - began) >= notice:
            tell(_describe(pool, ticket, waited))
            notice = waited + NEXT_NOTICE
        ticket.wait(_LOOK_AGAIN)


def _describe(pool: str, ticket: lease_table.Ticket, waited: float) -> str:
    mine = ticket.request
    lines = [
        f"{mine.holder} has waited {waited:.0f} s for {mine.count} of {len(mine.keys)} "
        f"{_NOUNS[pool]}:"
    ]
    for other in ticket.others:
        if other is None:
            lines.append("  a holder whose record was lost may have any of them")
        elif not set(mine.keys).isdisjoint(other.taken or other.keys):
            state = f"holds {', '.join(other.taken)}" if other.taken else f"waits for {other.count}"
            age = time.time() - other.since
            lines.append(f"  {other.holder} (pid {other.pid}) {state} ({age:.0f} s)")
    if len(lines) == 1:
        lines.append(f"  a process keeps the lock in {os.path.dirname(ticket.path)}")
    return "\n".join(lines)


def _enclosing(pool: str) -> _Hold | None:
    directory = f"{lease_table.root()}/{pool}"
    with lease_table.guard:
        for hold in reversed(_holds[pool]):
            inside = hold.thread in (None, threading.get_ident())
            if inside and os.path.dirname(hold.ticket) == directory:
                return hold
        with contextlib.suppress(KeyError, ValueError, TypeError, OSError):
            ticket, *keys = json.loads(os.environ[_VARIABLES[pool]])
            # The variable may be another thread's, or have outlived its lease.
            ancestors = os.path.dirname(ticket) == directory and not lease_table.is_ours(ticket)
            if ancestors and lease_table.is_alive(ticket):
                return _Hold(ticket, tuple(keys))
    return None


@contextlib.contextmanager
def _published(pool: str, hold: _Hold) -> Iterator[None]:
    """Makes a held lease visible to nested ones, also in subprocesses, by a variable."""
    name, holds = _VARIABLES[pool], _holds[pool]
    with lease_table.guard:
        if not holds:
            _replaced[pool] = os.environ.get(name)
        holds.append(hold)
        os.environ[name] = hold.variable
    try:
        yield
    finally:
        with lease_table.guard:
            if hold in holds:  # not so in a forked child
                holds.remove(hold)
                if value := holds[-1].variable if holds else _replaced[pool]:
                    os.environ[name] = value
                else:
                    os.environ.pop(name, None)
