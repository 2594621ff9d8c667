"""A pool's queue on disk, shared by all processes of a user.

Each request has a *ticket*: a named pipe that its owner keeps open. A pipe with no reader has a
dead owner, which holds across pid reuse and pid namespaces, and a byte in it wakes the owner.
The *table* is a JSON file, under a file lock, that says what each ticket wants or has.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import stat
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._core.channel import readable
from ..._core.errors import BadInput
from .lease_queue import LeaseRequest, serve

if TYPE_CHECKING:
    import filelock

_SUFFIX = ".ticket"
_FIELDS = {name: type(value) for name, value in vars(LeaseRequest("", 0, [], 0, 0.0)).items()}

_descriptors: dict[str, int] = {}  # of this process's tickets, by path
# Held across a fork, so that no child inherits the file lock or a ticket that is not listed.
guard = threading.RLock()


@functools.lru_cache(maxsize=4)
def _lock(directory: str) -> filelock.BaseFileLock:
    import filelock  # only on demand: its handlers make each later fork a millisecond slower

    return filelock.FileLock(f"{directory}/lock")


def _drop_tickets_in_child() -> None:
    _lock.cache_clear()  # filelock refuses a lock that was made before a fork
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.popitem()[1])
    guard.release()


os.register_at_fork(
    before=guard.acquire, after_in_parent=guard.release, after_in_child=_drop_tickets_in_child
)


def root() -> str:
    # Not under TMPDIR, which differs between runs that must see each other.
    default = f"/tmp/pytest-distgpu-leases-{os.geteuid()}"
    return os.path.abspath(os.environ.get("DISTGPU_LEASE_DIR") or default)


def is_ours(ticket: str) -> bool:
    return ticket in _descriptors


def is_alive(ticket: str) -> bool:
    try:
        descriptor = os.open(ticket, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT, errno.EISDIR):
            return False
        raise
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    os.close(descriptor)
    return is_pipe


class Ticket:
    """One request's place in a pool."""

    def __init__(self, pool: str, request: LeaseRequest) -> None:
        self._directory = f"{root()}/{pool}"
        self._name = os.urandom(8).hex() + _SUFFIX
        self.path = f"{self._directory}/{self._name}"
        self.request = request
        self.others: list[LeaseRequest | None] = []  # None: a live ticket whose record was lost

    def ask(self) -> bool:
        """Joins the queue or looks at it again, and says whether the keys are ours."""
        _make_private(self._directory)
        with contextlib.suppress(TimeoutError), self._table() as table:
            if self._name not in table:  # also when something cleaned the directory
                self._close()
                os.mkfifo(self.path, 0o600)
                _descriptors[self.path] = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
            self.request = table[self._name] = table.get(self._name) or self.request
            self.others = [request for name, request in table.items() if name != self._name]
        return bool(self.request.taken)

    def wait(self, seconds: float) -> None:
        descriptor = _descriptors.get(self.path)
        if descriptor is not None and readable([descriptor], seconds):
            os.read(descriptor, 4096)

    def leave(self) -> None:
        if not is_ours(self.path):  # a forked child is unwinding its parent's stack
            return
        self._close()
        # The keys are free by now. This only spares waiters the time to their next look.
        with contextlib.suppress(OSError):
            if self._tickets():
                with self._table():
                    pass

    def _close(self) -> None:
        with guard:
            if is_ours(self.path):
                os.close(_descriptors.pop(self.path))
                with contextlib.suppress(OSError):
                    os.unlink(self.path)

    def _tickets(self) -> list[str]:
        return [name for name in os.listdir(self._directory) if name.endswith(_SUFFIX)]

    @contextlib.contextmanager
    def _table(self) -> Iterator[dict[str, LeaseRequest | None]]:
        """Yields the live requests for editing, then serves and wakes those that can be served."""
        lock = _lock(self._directory)
        with guard, lock.acquire(timeout=1, poll_interval=0.0005):
            descriptor = os.open(f"{self._directory}/table.json", os.O_RDWR | os.O_CREAT, 0o600)
            with open(descriptor, "r+b") as file:
                old = file.read()
                table = self._living(_parse(old))
                yield table
                known = {name: request for name, request in table.items() if request}
                # A ticket with no record may hold anything, so all wait until it speaks or ends.
                served = serve(list(known.values()), time.time()) if known == table else []
                new = json.dumps({name: vars(request) for name, request in known.items()}).encode()
                if new != old:
                    # In place and padded: truncating or renaming makes ext4 flush.
                    file.seek(0)
                    file.write(new.ljust(len(old) if len(old) < 2**16 else 0))
                    file.truncate()
        for name, request in known.items():
            if name != self._name and any(request is other for other in served):
                _wake(f"{self._directory}/{name}")

    def _living(self, records: dict[str, LeaseRequest]) -> dict[str, LeaseRequest | None]:
        alive = set()
        for name in self._tickets():
            if is_alive(path := f"{self._directory}/{name}"):
                alive.add(name)
            else:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        return {name: records.get(name) for name in (*records, *alive) if name in alive}


def _wake(ticket: str) -> None:
    with contextlib.suppress(OSError), guard:
        descriptor = os.open(ticket, os.O_RDWR | os.O_NONBLOCK)  # as a reader too: no SIGPIPE
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


def _parse(text: bytes) -> dict[str, LeaseRequest]:
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return {
            name: LeaseRequest(**record)
            for name, record in json.loads(text).items()
            if {field: type(value) for field, value in record.items()} == _FIELDS
            and all(isinstance(key, str) for key in record["keys"] + record["taken"])
        }
    return {}


def _make_private(pool_directory: str) -> None:
    for path in (os.path.dirname(pool_directory), pool_directory):
        try:
            if not os.path.lexists(path):
                os.makedirs(path, 0o700, exist_ok=True)
            link, target = os.lstat(path), os.stat(path)
        except OSError as error:
            problem = f"cannot be made ({error.strerror})"
        else:
            if {link.st_uid, target.st_uid} != {os.geteuid()}:
                problem = "belongs to another user"
            elif not stat.S_ISDIR(target.st_mode):
                problem = "is not a directory"
            elif target.st_mode & 0o022:
                problem = "can be written by other users"
            else:
                continue
        raise BadInput(
            f"the lease directory {path} {problem}: "
            "set DISTGPU_LEASE_DIR to a directory of your own with mode 0700"
        )
