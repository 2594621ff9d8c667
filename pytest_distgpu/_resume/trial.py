"""Decides whether a job resumes, and raises the failure or the refusal if it does not."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._core.errors import BadInput, RankFailure
from . import crash_points, diagnosis, report, states
from .crash_points import CrashPoint
from .diagnosis import Pattern
from .errors import ResumeError
from .job import DIRECTORY, ResumableJob
from .resumes import Resumes
from .states import Scanner, State
from .unbroken import Unbroken

_SURVEY = 8  # states from all over the job that are tried after the first failure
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
    """Judges the resumes of a job on `size` ranks against its unbroken run."""

    def __init__(self, job: ResumableJob, size: int, unbroken: Unbroken) -> None:
        self._job, self._size, self._unbroken = job, size, unbroken

    def judge(
        self, resumes: Resumes, points: Sequence[CrashPoint], show: Callable[[str], None]
    ) -> None:
        """Resumes from each point, and raises unless that shows the job to be sound."""
        __tracebackhide__ = True
        for number, point in enumerate(points, 1):
            show(f"crash state {number} of {len(points)}")
            if resumes.at(point).failure:
                show("looking into a failure")
                self._explain_failure(resumes)
        self._require_progress(resumes)
        for timeline in resumes.timelines:
            if lost := diagnosis.lost_progress(timeline, resumes.by_state):
                first = resumes.onset(lost[0], lambda resume: not resume.skipped_work)
                self._fail(first.point, first.failure or _STARTED_OVER, Pattern.SOME_MOMENTS.value)
        self._try_other_seeds(self._earliest_checkpoint(resumes))

    def _explain_failure(self, resumes: Resumes) -> NoReturn:
        """Tries enough other states to tell which resumes fail, and from which change on."""
        __tracebackhide__ = True
        for point in crash_points.sample(resumes.points, _SURVEY):
            if not resumes.is_late:
                resumes.at(point)
        pattern, shown = diagnosis.diagnose(resumes.tried)
        followed = set()
        while pattern is not Pattern.SOME_MOMENTS and shown.point not in followed:
            if resumes.is_late:
                pattern = Pattern.CUT_SHORT
                break
            followed.add(shown.point)
            resumes.follow(shown)
            pattern, shown = diagnosis.diagnose(resumes.tried)
        if pattern in (Pattern.SOME_MOMENTS, Pattern.UNCLEAR):
            first = resumes.onset(shown.point, lambda resume: bool(resume.failure))
        elif shown.work is not None:
            first = resumes.onset(shown.point, lambda r: bool(r.failure) and r.work == shown.work)
        else:
            first = shown
        failed = sum(1 for resume in resumes.tried if resume.failure)
        counts = f"{failed} of the {len(resumes.tried)} crash states that were tried fail."
        self._fail(first.point, first.failure or "", f"{counts}\n{pattern.value}", replay=True)

    def _require_progress(self, resumes: Resumes) -> None:
        __tracebackhide__ = True
        count = len(resumes.tried)
        if not resumes.has_read:
            raise BadInput(
                f"train never reads what it saved, in any of {count} restarts, so nothing was "
                "resumed: have it begin by loading the newest checkpoint in its directory"
            )
        if not any(resume.skipped_work for resume in resumes.tried):
            raise BadInput(
                f"train reads what it saved, but each of {count} restarts did as much as an "
                "unbroken run, so nothing was resumed: have it go on from the saved step, and "
                "check that no `except` hides a load that fails"
            )

    def _earliest_checkpoint(self, resumes: Resumes) -> CrashPoint:
        """Returns the point whose resume had most left to do, or raises if that is no training."""
        __tracebackhide__ = True
        earliest = max((r for r in resumes.tried if r.skipped_work), key=lambda r: r.work or 0)
        if earliest.work or not resumes.counts_training:
            return earliest.point
        # A small sample may have met only the last checkpoint.
        earliest = resumes.onset(earliest.point, lambda r: r.skipped_work or bool(r.failure))
        if earliest.failure:
            self._explain_failure(resumes)
        if not earliest.work:
            raise BadInput(
                "train has a checkpoint only once its training is over, so no restart trained on "
                "from one: have it save more often, such as after each step"
            )
        return earliest.point

    def _try_other_seeds(self, point: CrashPoint) -> None:
        """Resumes once with other seeds, as equal ones can make up for what was not saved."""
        __tracebackhide__ = True
        if failure := self._failure_from(point.state, reseed=True):
            self._fail(point, failure, _NEEDS_ITS_SEED)

    def replay(self) -> None:
        """Resumes from the state that an earlier failure kept, and shows what the ranks print."""
        __tracebackhide__ = True
        state = Scanner(self._job.kept).scan()
        if failure := self._failure_from(state, quiet=False):
            heading = "the job does not resume from the kept state"
            raise ResumeError(f"{heading}\n\n{report.outcome(state, failure)}", self._job.folder)

    def _failure_from(self, state: State, reseed: bool = False, quiet: bool = True) -> str | None:
        states.restore(state, self._job.root)
        try:
            ending = self._job.run(self._size, reseed=reseed, quiet=quiet)
        except RankFailure as failure:
            return str(failure)
        return self._unbroken.difference(ending)

    def _fail(
        self, point: CrashPoint, failure: str, summary: str, replay: bool = False
    ) -> NoReturn:
        __tracebackhide__ = True
        states.restore(point.state, self._job.kept)
        lines = [report.crash(point), "", report.outcome(point.state, failure), "", summary]
        lines.append(f"The state is kept in {os.path.join(self._job.kept, DIRECTORY)}.")
        if replay:
            lines.append(f"To resume from it alone, add replay={self._job.folder!r} to this call.")
        raise ResumeError("\n".join(lines), self._job.folder)
