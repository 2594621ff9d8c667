"""What the resumes of a job show when they are taken together."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._core.stacks import grouped
from .crash_points import CrashPoint
from .states import State


@dataclass(frozen=True)
class Resume:
    """How the run from one crash point went."""

    point: CrashPoint
    failure: str | None  # the error, or the first difference
    work: float | None  # as a share of an unbroken run's; None if it did not end

    @property
    def skipped_work(self) -> bool:
        return self.work is not None and self.work < 1


class Pattern(enum.Enum):
    """Which resumes fail, with what that means."""

    EVERY = (
        "Every resume that uses a checkpoint fails or differs, except where no training is left. "
        "So some state is not saved, or not restored."
    )
    SOME_CHECKPOINTS = (
        "Every resume from this checkpoint differs, also once its save has ended. So some state is "
        "not saved, or not restored, though other checkpoints happen not to need it."
    )
    SOME_MOMENTS = (
        "Only some resumes fail, and others go on from a checkpoint to the right result. "
        "So the save is not atomic."
    )
    UNCLEAR = (
        "Only resumes from the last checkpoint pass. Either the save is not atomic, or the job "
        "cannot train after a load: a job that saves more often would show which."
    )
    CUT_SHORT = "The resumes took too long to find out whether all of them fail, or only some."


def diagnose(resumes: Sequence[Resume]) -> tuple[Pattern, Resume]:
    """Returns the pattern of the failures, of which there is at least one, and the best to show.

    Resumes that did the same work used the same checkpoint. If one of them passes, that checkpoint
    has all that is needed, and the others only met it at a bad moment.
    """
    failed = [resume for resume in resumes if resume.failure]
    checkpoints = grouped((r for r in resumes if r.skipped_work), lambda resume: resume.work)
    checkpoints.sort(key=lambda group: -(group[0].work or 0))
    bad = [group for group in checkpoints if all(resume.failure for resume in group)]
    good_midway = [group for group in checkpoints[:-1] if group not in bad]
    if bad and not good_midway:
        return Pattern.EVERY, bad[0][0]
    if bad:
        return Pattern.SOME_CHECKPOINTS, bad[0][0]
    if not checkpoints:
        return Pattern.EVERY, failed[-1]  # the later, the likelier that a save had ended
    if not good_midway and checkpoints[-1][0].work == 0 and all(r.work is None for r in failed):
        return Pattern.UNCLEAR, failed[0]
    return Pattern.SOME_MOMENTS, failed[0]


def lost_progress(
    timeline: Sequence[CrashPoint], resumes: Mapping[State, Resume]
) -> list[CrashPoint]:
    """Returns the points of a run at which the job starts over, between two at which it resumes.

    Their results are right, but a crash there costs all the training that had been saved. A job
    may still delete its checkpoints for good when it has finished.
    """
    tried = [(point, resumes[point.state]) for point in timeline if point.state in resumes]
    resumable = [index for index, (_, resume) in enumerate(tried) if resume.skipped_work]
    if not resumable:
        return []
    between = tried[resumable[0] : resumable[-1]]
    return [point for point, resume in between if not resume.failure and not resume.skipped_work]
