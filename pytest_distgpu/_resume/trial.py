"""The runs of one `assert_resumes`, in order: unbroken, recorded, and resumed."""

from __future__ import annotations

import dataclasses
import math
import os
import stat
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._core.errors import BadInput, RankFailure
from . import crash_points, diagnosis, report, results, states
from .crash_points import CrashPoint
from .diagnosis import Pattern, Resume
from .errors import ResumeError
from .job import DIRECTORY, Ending, Job
from .recording import Recorder, Writer
from .results import Tolerance
from .states import Scanner, State
from .watching import Watcher

KEPT = "crash-state"  # in the job's folder, beside its root
# After a failure, further resumes only refine the report, and each may hang until its timeout.
_SECONDS_AFTER_A_FAILURE = 60
_RESUMED = "resumed: {}; unbroken: {}"
_STARTED_OVER = (
    "It found no checkpoint to use and trained from the start, though an earlier crash would have "
    "left it one. Remove the old checkpoint only once the new one is whole."
)
_NEEDS_ITS_SEED = (
    "It passes only if the restarted ranks begin with the random state of the first ones, which "
    "new processes do not. So the job draws something at its start, such as an order of samples, "
    "that it neither seeds nor saves."
)


class Trial:
    """Runs a job unbroken on `size` ranks, and from its crash states on `resume_size`."""

    def __init__(
        self,
        job: Job,
        size: int,
        resume_size: int,
        tolerance: Tolerance,
        show: Callable[[str], None],
    ) -> None:
        __tracebackhide__ = True
        self._job, self._size, self._resume_size = job, size, resume_size
        self._tolerance, self._show = tolerance, show
        self._scanner = Scanner(job.root)
        self._timelines: list[list[CrashPoint]] = []
        self._resumes: dict[State, Resume] = {}
        self._has_read = False
        # What a run from the start does, on `resume_size` ranks.
        self._all_nodes = self._all_writes = 0
        show("running the job unbroken")
        self._empty = job.empty_state()
        self._expected = job.run(size, quiet=False).results
        if reason := results.why_unfit(self._expected):
            raise BadInput(reason)

    def record(self) -> list[CrashPoint]:
        """Records runs until each writer has been the slowest. Returns the distinct states."""
        __tracebackhide__ = True
        writers = self._record(None)
        points = self._timelines[0]
        if not any(e.kind == stat.S_IFREG and e.blocks for point in points for e in point.state):
            raise BadInput(
                "train saves nothing in its directory, so there is nothing to resume from: have "
                "it write its checkpoints under the path that it gets as its second argument"
            )
        done = {max(writers)}  # with no slow writer, the last one goes last
        while writers - done:
            slow = min(writers - done)
            done.add(slow)
            writers |= self._record(slow)
        if self._resume_size != self._size:
            self._run_on_the_other_size()
        return crash_points.distinct(self._timelines)

    def _record(self, slow: Writer | None) -> set[Writer]:
        __tracebackhide__ = True
        self._show(f"recording run {len(self._timelines) + 1}")
        states.restore(self._empty, self._job.root)
        recorder = Recorder(self._job.root, self._scanner, self._size, slow)
        timing = f"{report.name_writer(slow)} is" if slow else "the higher ranks are"
        try:
            ending = self._job.run(self._size, recorder)
        except RankFailure as failure:
            raise RankFailure(
                f"{failure}\n\nThis run was unbroken, like an earlier one that passed. In this one "
                f"{timing} slow to change files, so a barrier or a wait may be missing.",
                failure.rank,
            ) from None
        recorder.finish()
        if difference := self._difference(ending, "one run: {}; another: {}"):
            raise BadInput(
                f"two unbroken runs differ, so a resumed one cannot be judged: {difference}\n"
                "Seed every generator, and return nothing that depends on the time. For kernels "
                "that are not deterministic, give rtol and atol. If none of that applies, look for "
                f"a race: in one of the runs, {timing} slow to change files."
            )
        self._all_nodes, self._all_writes = ending.graph_nodes, recorder.writes
        self._timelines.append(list(crash_points.timeline(recorder.changes)))
        return {change.cause.writer for change in recorder.changes}

    def _run_on_the_other_size(self) -> None:
        __tracebackhide__ = True
        states.restore(self._empty, self._job.root)
        watcher = Watcher(self._job.root)
        ending = self._job.run(self._resume_size, watcher)
        labels = f"on {self._resume_size} ranks: {{}}; on {self._size}: {{}}"
        if difference := self._difference(ending, labels):
            raise BadInput(
                f"unbroken runs on {self._size} and on {self._resume_size} ranks differ, so a "
                f"resumed one cannot be judged: {difference}\n"
                "For resume_size, keep the global batch the same at any size, return whole "
                "tensors and not shards, and give rtol and atol for the rounding of sums."
            )
        self._all_nodes, self._all_writes = ending.graph_nodes, watcher.writes

    def resume_from(self, points: Sequence[CrashPoint], are_all: bool) -> None:
        """Resumes from each point, and raises unless that shows the job to be sound."""
        __tracebackhide__ = True
        tried = self._try_each(points)
        if failed := [resume.point for resume in tried if resume.failure]:
            is_complete = len(tried) == len(points)
            pattern, shown = diagnosis.diagnose(tried, are_all and is_complete)
            if not is_complete and pattern is not Pattern.SOME_MOMENTS:
                pattern = Pattern.CUT_SHORT
            if pattern is Pattern.SOME_MOMENTS and is_complete:
                timeline = next(line for line in self._timelines if shown.point in line)
                shown = self._onset(timeline, shown.point, lambda resume: bool(resume.failure))
            summary = f"{report.places(failed, len(tried))}\n{pattern.value}"
            self._fail(shown.point, shown.failure or "", summary, replay=True)
        self._require_progress(tried)
        for timeline in self._timelines:
            if lost := diagnosis.lost_progress(timeline, self._resumes):
                shown = self._onset(timeline, lost[0], lambda resume: not resume.skipped_work)
                self._fail(shown.point, shown.failure or _STARTED_OVER, Pattern.SOME_MOMENTS.value)
        self._resume_with_other_seeds(tried)

    def _try_each(self, points: Sequence[CrashPoint]) -> list[Resume]:
        tried: list[Resume] = []
        deadline = math.inf
        for point in points:
            began = time.monotonic()
            if began > deadline:
                break
            self._show(f"crash state {len(tried) + 1} of {len(points)}")
            tried.append(self._resume(point))
            if tried[-1].failure:
                deadline = min(deadline, began + _SECONDS_AFTER_A_FAILURE)
        return tried

    def _onset(
        self, timeline: list[CrashPoint], point: CrashPoint, is_bad: Callable[[Resume], bool]
    ) -> Resume:
        """Bisects back from a bad point to the change that made it so, which a sample may lack."""
        bad = timeline.index(point)
        known = (i for i in reversed(range(bad)) if timeline[i].state in self._resumes)
        good = next((i for i in known if not is_bad(self._resume(timeline[i]))), -1)
        while bad - good > 1:
            middle = (good + bad) // 2
            if is_bad(self._resume(timeline[middle])):
                bad = middle
            else:
                good = middle
        return self._resume(timeline[bad])

    def _resume(self, point: CrashPoint) -> Resume:
        if point.state not in self._resumes:
            self._resumes[point.state] = self._run_from(point)
        return dataclasses.replace(self._resumes[point.state], point=point)

    def _run_from(self, point: CrashPoint) -> Resume:
        states.restore(point.state, self._job.root)
        # Watching costs time, so it stops once it has nothing more to tell.
        watcher = Watcher(self._job.root)
        needs_watching = not self._has_read or not self._all_nodes
        try:
            ending = self._job.run(self._resume_size, watcher if needs_watching else None)
        except RankFailure as failure:
            return Resume(point, str(failure), None)
        if self._all_nodes:
            work = ending.graph_nodes / self._all_nodes
        else:
            work = watcher.writes / max(self._all_writes, 1)
        self._has_read |= any(entry.path in watcher.read for entry in point.state)
        return Resume(point, self._difference(ending, _RESUMED), work)

    def _require_progress(self, resumes: Sequence[Resume]) -> None:
        __tracebackhide__ = True
        if not self._has_read:
            raise BadInput(
                f"train never reads what it saved, in any of {len(resumes)} restarts, so nothing "
                "was resumed: have it begin by loading the newest checkpoint in its directory"
            )
        if not any(resume.skipped_work for resume in resumes):
            raise BadInput(
                f"train reads what it saved, but each of {len(resumes)} restarts did as much as an "
                "unbroken run, so nothing was resumed: have it go on from the saved step, and "
                "check that no `except` hides a load that fails"
            )

    def _resume_with_other_seeds(self, resumes: Sequence[Resume]) -> None:
        """Every run has had the same seeds, which can make up for something that was not saved."""
        __tracebackhide__ = True
        resumed = sorted((r for r in resumes if r.skipped_work), key=lambda r: r.work or 0)
        point = resumed[len(resumed) // 2].point
        if failure := self._failure_from(point.state, reseed=True):
            self._fail(point, failure, _NEEDS_ITS_SEED)

    def replay(self) -> None:
        """Resumes from the state that an earlier failure kept, and shows what the ranks print."""
        __tracebackhide__ = True
        state = Scanner(os.path.join(self._job.folder, KEPT)).scan()
        if failure := self._failure_from(state, quiet=False):
            raise ResumeError(
                "the job does not resume from the kept state\n\n"
                f"The directory held:\n{report.indented(report.listing(state))}\n\n"
                f"The resumed run:\n{report.indented(failure)}",
                self._job.folder,
            )

    def _failure_from(self, state: State, reseed: bool = False, quiet: bool = True) -> str | None:
        states.restore(state, self._job.root)
        try:
            ending = self._job.run(self._resume_size, reseed=reseed, quiet=quiet)
        except RankFailure as failure:
            return str(failure)
        return self._difference(ending, _RESUMED)

    def _difference(self, ending: Ending, labels: str) -> str | None:
        return results.first_difference(ending.results, self._expected, self._tolerance, labels)

    def _fail(
        self, point: CrashPoint, failure: str, summary: str, replay: bool = False
    ) -> NoReturn:
        __tracebackhide__ = True
        folder = self._job.folder
        states.restore(point.state, os.path.join(folder, KEPT))
        lines = [report.crash(point, failure), "", summary]
        lines.append(f"The state is kept in {os.path.join(folder, KEPT, DIRECTORY)}.")
        if replay:
            lines.append(f"To resume from it alone, add replay={folder!r} to this call.")
        raise ResumeError("\n".join(lines), folder)
