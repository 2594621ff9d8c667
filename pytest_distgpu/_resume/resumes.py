"""Runs the job from crash points, and searches around one that fails."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

from .._core.errors import RankFailure
from . import crash_points, states
from .crash_points import CrashPoint
from .diagnosis import Resume
from .job import ResumableJob
from .states import State
from .unbroken import Record, Unbroken
from .watching import FileWatcher

# After a failure, further resumes only refine the report, and each may hang until its timeout.
_SECONDS_AFTER_A_FAILURE = 60


class Resumes:
    """The resumes of a job on `size` ranks. Each state is run at most once.

    Attributes:
        points: One for each distinct state, in the order of the recorded runs.
        has_read: Whether any resume has read a file of its state.
    """

    def __init__(self, job: ResumableJob, size: int, unbroken: Unbroken, record: Record) -> None:
        self.timelines = record.timelines
        self.points = crash_points.distinct(record.timelines)
        self.by_state: dict[State, Resume] = {}
        self.has_read = False
        self._job, self._size, self._unbroken, self._effort = job, size, unbroken, record.effort
        self._deadline = math.inf

    @property
    def tried(self) -> list[Resume]:
        return [self.by_state[p.state] for p in self.points if p.state in self.by_state]

    @property
    def counts_training(self) -> bool:
        """Whether work is counted in autograd's nodes, so that none means no training."""
        return bool(self._effort.graph_nodes)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def at(self, point: CrashPoint) -> Resume:
        __tracebackhide__ = True
        if point.state not in self.by_state:
            began = time.monotonic()
            self.by_state[point.state] = resume = self._run(point)
            if resume.failure:
                self._deadline = min(self._deadline, began + _SECONDS_AFTER_A_FAILURE)
        return dataclasses.replace(self.by_state[point.state], point=point)

    def _run(self, point: CrashPoint) -> Resume:
        __tracebackhide__ = True
        states.restore(point.state, self._job.root)
        watcher = FileWatcher(self._job.root)
        # Watching costs time, so it stops once it has nothing more to tell.
        needs_watching = not self.has_read or not self.counts_training
        try:
            ending = self._job.run(self._size, watcher if needs_watching else None)
        except RankFailure as failure:
            return Resume(point, str(failure), None)
        if self.counts_training:
            work = ending.graph_nodes / self._effort.graph_nodes
        else:
            work = watcher.writes / max(self._effort.writes, 1)
        self.has_read |= any(entry.path in watcher.read for entry in point.state)
        return Resume(point, self._unbroken.difference(ending), work)

    def follow(self, failed: Resume) -> None:
        """Tries the states after a failure, until one passes or uses a later checkpoint.

        A sample may lack the one state which shows that the failure ends with the save.
        """
        timeline = self._timeline_of(failed.point)
        for point in timeline[timeline.index(failed.point) :]:
            if point.torn or self.is_late:
                continue
            resume = self.at(point)
            if not resume.failure and resume.skipped_work:
                return
            if resume.work is not None and failed.work is not None and resume.work < failed.work:
                return

    def onset(self, point: CrashPoint, is_bad: Callable[[Resume], bool]) -> Resume:
        """Bisects back from a bad point to the change that made it so, which a sample may lack."""
        timeline = self._timeline_of(point)
        bad = timeline.index(point)
        known = (i for i in reversed(range(bad)) if timeline[i].state in self.by_state)
        good = next((i for i in known if not is_bad(self.at(timeline[i]))), -1)
        while bad - good > 1 and not self.is_late:
            middle = (good + bad) // 2
            if is_bad(self.at(timeline[middle])):
                bad = middle
            else:
                good = middle
        return self.at(timeline[bad])

    def _timeline_of(self, point: CrashPoint) -> list[CrashPoint]:
        return next(timeline for timeline in self.timelines if point in timeline)
