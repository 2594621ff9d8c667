"""The watcher: a thread that hears from all children, checks their jobs, and ends stuck ones.

Unlike the supervisor it starts nothing, and leaves a failed rank to the launcher that started it.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import math
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .._check.call_text import Finding
from .._child.messages import Destroyed, Exiting, Hello, Opened, Unsupported, socket_path
from .._core import notices, procfs
from .._core.channel import readable
from .._core.clock import Stopwatch
from .._core.messages import Notice, Snapshot
from . import outsiders, processes
from .children import Child
from .jobs import ChildJob

# Seconds.
_TICK = 0.1
_PROBE_EVERY = 0.2
_HELD_BACK = 3.0  # at most, for a rank that exits after a failed call
_LAST_MOMENTS = 1.0  # for the children that their owner has left running to end by themselves
_OVERDUE = 5.0  # for a launcher to end once its ranks have been killed


@dataclass
class News:
    """What the watcher has learnt since it was last asked."""

    findings: list[Finding] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)  # the reasons of skips
    summary_lines: list[str] = field(default_factory=list)  # as `_plugin/summary.py` takes them


class Watcher:
    """Listens in `directory`. Any thread may call the public methods.

    Args:
        directory: A private directory, which the children are told of.
        on_overdue: Called in the watcher's thread, every few seconds, for as long as nobody takes
            the news of a finding or a skip.
    """

    def __init__(self, directory: str, on_overdue: Callable[[], None] = lambda: None) -> None:
        self._directory, self._on_overdue = directory, on_overdue
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_path(directory) as path:
            self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._lock = threading.RLock()
        self._stopwatch = Stopwatch()
        self._living: list[Child] = []
        self._owned: dict[str, list[Child]] = {}  # also those that have ended
        self._jobs: list[ChildJob] = []
        self._job_numbers = itertools.count(1)
        self._ended_owners: set[str] = set()
        self._news = News()
        self._raced: set[Child] = set()  # since the last news
        self._launchers: set[int] = set()  # the ancestors of ranks that we have killed
        self._probed = 0.0
        self._overdue_at = math.inf
        self._is_closed = False
        procfs.in_forks(self._close_sockets)
        # Not a threading.Thread, so that tests which count or join threads do not meet it.
        _thread.start_new_thread(self._watch, ())

    def take_news(self) -> News:
        """Judges every job as far as it has come, and returns what is new."""
        with self._lock:
            now = self._read()
            for job in list(self._jobs):
                self._judge(job, now, is_final=not job.ranks)
            self._news.unsupported += outsiders.take(self._directory)
            news, self._news = self._news, News()
            self._raced.clear()
            self._overdue_at = math.inf
            return news

    def standing_still(self, seconds: float) -> list[tuple[Child, float]]:
        """The children that have made no collective for so long, but for launchers of others."""
        with self._lock:
            now, tree = self._read(), processes.Tree()
            launchers = {pid for child in self._living for pid in tree.ancestors(child.pid)}
            return [
                (child, now - child.progressed_at)
                for child in self._living
                if child.rank is not None or child.pid not in launchers
                if now - child.progressed_at >= seconds
            ]

    def end(self, owner: str) -> tuple[list[Child], list[Child]]:
        """Kills what an owner has left running. Returns all its children, and the killed ones."""
        self._await(lambda: not self._left_by(owner), _LAST_MOMENTS)
        with self._lock:
            self._ended_owners.add(owner)
            left = self._left_by(owner)
            self._kill_with_relatives(left)
        self._await(lambda: all(child.has_ended for child in left), _LAST_MOMENTS)
        with self._lock:
            return self._owned.pop(owner, []), left

    def close(self) -> None:
        """Stops watching. The workers of a pool live on, for multiprocessing to end them."""
        with self._lock:
            self._read()
            for child in self._living:
                child.release()
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
            self._close_sockets()

    def _close_sockets(self) -> None:
        """Also in a fork, which would keep the children from noticing this process's death."""
        self._is_closed = True
        self._listener.close()
        while self._living:
            self._living.pop().close()

    def _await(self, condition: Callable[[], bool], seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with self._lock:
                self._read()
                if condition():
                    return
            time.sleep(_TICK / 10)

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._is_closed:
                    return
                with self._own_faults_found():
                    self._decide(self._read())
                fds = [self._listener.fileno(), *(fd for c in self._living for fd in c.fds())]
                is_busy = self._living or self._overdue_at < math.inf
            # Not for ever, since another thread may accept the next child.
            readable(fds, _TICK if is_busy else 10 * _TICK)

    @contextlib.contextmanager
    def _own_faults_found(self) -> Iterator[None]:
        """Makes a finding of a bug here, which would otherwise pass unchecked jobs."""
        try:
            yield
        except Exception:
            summary = "pytest-distgpu failed while it checked child processes"
            self._news.findings.append(Finding(summary, traceback.format_exc(), ()))
            self._jobs.clear()

    def _read(self) -> float:
        """Takes in all that has happened, and returns the time."""
        now = self._stopwatch.read()
        with contextlib.suppress(BlockingIOError):
            while True:
                self._living.append(Child(self._listener.accept()[0], now))
        for child in list(self._living):
            said = list(child.messages())
            if has_exited := child.has_exited():
                said += child.messages()
            for job in self._jobs if said else ():  # what it logged came before what it said
                job.read_logs(now)
            for message in said:
                self._handle(child, message, now)
            if has_exited:
                self._living.remove(child)
                child.close()
                for job in self._jobs:
                    job.left(child, cleanly=False)
        for job in self._jobs:
            job.read_logs(now)
        return now

    def _handle(self, child: Child, message: object, now: float) -> None:
        if isinstance(message, Hello):
            self._owned.setdefault(child.owner, []).append(child)
            if child.owner in self._ended_owners:  # it was still starting then
                self._kill_with_relatives(self._left_by(child.owner))
        elif isinstance(message, Opened):
            job = next((job for job in self._jobs if job.admits(message)), None)
            if job is None:
                self._jobs.append(job := ChildJob(message, next(self._job_numbers), now))
            job.add(child, message)
            child.progressed_at = now
        elif isinstance(message, Snapshot):
            for job in self._jobs:
                job.saw(child, message, now)
        elif isinstance(message, Destroyed):
            for job in self._jobs:
                job.left(child, cleanly=not message.in_handler)
        elif isinstance(message, Exiting):
            child.exiting_since = now
        elif isinstance(message, Notice):
            notices.add(message.text)
        elif isinstance(message, Unsupported):
            self._news.unsupported.append(message.reason)
            self._expect_an_end(now)
        elif isinstance(message, Finding) and child not in self._raced:
            self._raced.add(child)
            self._news.findings.append(message)
            self._expect_an_end(now)

    def _decide(self, now: float) -> None:
        for child in self._living:
            if child.exiting_since is not None:
                is_held = any(job.holds_back(child) for job in self._jobs)
                if not is_held or now >= child.exiting_since + _HELD_BACK:
                    child.release()
        for job in [job for job in self._jobs if job.is_over]:
            self._judge(job, now, is_final=True)
        if now >= self._probed + _PROBE_EVERY:
            asked, self._probed = self._probed, now
            for job in list(self._jobs):
                if job.ranks and (finding := job.certain_finding(now, asked)):
                    self._found(job, finding)
                    self._kill_ranks(job, now)
            for child in self._living:
                child.probe()
        if now >= self._overdue_at:
            self._overdue_at = now + _OVERDUE
            # A pool waits for ever for the result of a dead worker.
            processes.kill({c.pid for c in self._living if c.pid in self._launchers})
            self._launchers.clear()
            self._on_overdue()

    def _judge(self, job: ChildJob, now: float, is_final: bool) -> None:
        if finding := job.finding(now):
            self._found(job, finding)
        elif is_final:
            self._news.summary_lines += job.summary_lines(now)
            self._jobs.remove(job)

    def _found(self, job: ChildJob, finding: Finding) -> None:
        self._news.findings.append(finding)
        self._jobs.remove(job)

    def _kill_ranks(self, job: ChildJob, now: float) -> None:
        tree, ranks = processes.Tree(), {child.pid for child in job.ranks} - {os.getpid()}
        self._launchers.update(pid for rank in ranks for pid in tree.ancestors(rank))
        processes.kill(tree.with_descendants(ranks))
        self._expect_an_end(now)

    def _expect_an_end(self, now: float) -> None:
        self._overdue_at = min(self._overdue_at, now + _OVERDUE)

    def _left_by(self, owner: str) -> list[Child]:
        """An owner's living children, but for the workers of pools, which later tests may use.

        A pool hangs once an idle worker is killed, since that one holds the lock of its queue.
        """
        mine = [c for c in self._living if c.owner == owner and c.pid != os.getpid()]
        workers = processes.of_multiprocessing() if mine else {}
        in_jobs = [child for job in self._jobs for child in job.ranks]
        return [c for c in mine if c.pid not in workers or (c in in_jobs and not workers[c.pid])]

    def _kill_with_relatives(self, children: list[Child]) -> None:
        """Kills children, the shells and launchers that led to them, and all that those started."""
        if not children:
            return
        tree, workers = processes.Tree(), processes.of_multiprocessing()
        found = {child.pid for child in children}
        for child in children:
            for pid in tree.ancestors(child.pid):
                if pid in workers or not processes.was_started_with(pid, child.owner):
                    break
                found.add(pid)
        processes.kill(tree.with_descendants(found))
