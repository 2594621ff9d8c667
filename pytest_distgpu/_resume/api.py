"""`assert_resumes`, and the checks of its arguments."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core import settings, system
from .._core.errors import BadInput
from .errors import ResumeError


@dataclass(frozen=True)
class StateCounts:
    """How many distinct crash states a job has, and from how many of them it was resumed."""

    found: int
    tried: int


def assert_resumes(
    train: Callable[..., object],
    *,
    world_size: int,
    resume_size: int | None = None,
    rtol: float = 0,
    atol: float = 0,
    args: Sequence[object] = (),
    max_states: int | None = 200,
    replay: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> StateCounts:
    """Checks that a job ends as an unbroken run does, wherever a crash interrupts it.

    The job is run unbroken, and then from each state in which a crash could have left its
    directory: after every change that any thread of any rank makes there, and with a file half
    written. Like `run()`, this starts its own ranks, so call it from a test without the mark.

    Args:
        train: The whole job, called on each rank as `train(comms, directory, *args)`. It resumes
            from the `pathlib.Path` if it can, trains to the end, saving there as it goes, and
            returns its final state.
        world_size: The number of ranks.
        resume_size: The number of ranks after the crash, if it is another.
        rtol: The relative tolerance of floating-point results. By default, their bits must agree.
        atol: The absolute tolerance.
        args: Further arguments for `train`.
        max_states: With more states than this, a seeded sample is tried. None tries them all.
        replay: The folder that a failure has kept. Only its state is tried.
        **keywords: Those of `run()`, but for `expect_crash`. `timeout` holds for each run.

    Raises:
        ResumeError: A resumed run failed, ended differently, or had lost its checkpoint.
        RankFailure: An unbroken run failed.
        ValueError: An argument is bad, or a pass would prove nothing: the job saves nothing
            before its end, does not use what it saved, returns nothing, or ends differently in two
            unbroken runs.
    """
    __tracebackhide__ = True
    if not callable(train):
        raise BadInput(f"assert_resumes() was given {train!r}: pass the function, not its result")
    if not isinstance(args, tuple | list):
        raise BadInput(f"args is a {type(args).__name__}: pass a tuple, such as args=(value,)")
    if "expect_crash" in keywords:
        raise BadInput("assert_resumes() kills no rank, so none will crash: drop expect_crash")
    size = settings.world_size("world_size", world_size, settings.active[-1])
    if resume_size is None:
        resume_size = size
    resume_size = settings.world_size("resume_size", resume_size, settings.active[-1])
    if max_states is not None:
        max_states = settings.count("max_states", max_states)
    rtol, atol = _tolerance("rtol", rtol), _tolerance("atol", atol)
    system.require_posix()
    from . import crash_points, seccomp, states
    from .job import ResumableJob
    from .progress import progress_line
    from .results import Tolerance
    from .resumes import Resumes
    from .trial import Trial
    from .unbroken import Unbroken

    seccomp.require_support()
    folder = tempfile.mkdtemp(prefix="distgpu-resume-") if replay is None else os.fspath(replay)
    job = ResumableJob(train, tuple(args), keywords, os.path.realpath(folder))
    keep = replay is not None
    if keep and not os.path.isdir(job.kept):
        raise BadInput(
            f"replay is {folder!r}, where no crash state is kept: give the folder that a failure "
            "names, or drop replay to try every state"
        )
    try:
        with progress_line() as show:
            show("running the job unbroken")
            unbroken = Unbroken(job, size, Tolerance(rtol, atol))
            trial = Trial(job, resume_size, unbroken)
            if replay is not None:
                _say("assert_resumes tried only the state given by replay=")
                trial.replay()
                return StateCounts(1, 1)
            resumes = Resumes(job, resume_size, unbroken, unbroken.record(resume_size, show))
            found = len(resumes.points)
            chosen = crash_points.sample(resumes.points, max_states or found)
            trial.judge(resumes, chosen, show)
            if len(chosen) < found:
                _say(
                    f"assert_resumes tried a sample of {len(chosen)} of {found} crash states "
                    "(max_states=None tries all)"
                )
            return StateCounts(found, len(chosen))
    except ResumeError:
        keep = True
        raise
    finally:
        states.remove(job.root if keep else job.folder)


def _tolerance(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise BadInput(f"{name} is {value!r}: use a finite number of 0 or more, such as 1e-5")
    return float(value)


def _say(text: str) -> None:
    """Adds a line to pytest's summary, or prints it where there is no pytest."""
    if settings.summary_lines is None:
        print(f"distgpu: {text}", file=sys.stderr)
    else:
        settings.summary_lines.append(f"{text} in {{names}}")
