"""The runs of a job that no crash interrupts: one to compare with, and those that are recorded."""

from __future__ import annotations

import stat
from collections.abc import Callable
from dataclasses import dataclass

from .._core.errors import BadInput, RankFailure
from . import crash_points, report, results, states
from .crash_points import CrashPoint
from .job import Ending, ResumableJob
from .recording import Recorder, Writer
from .results import Tolerance
from .states import Scanner
from .watching import FileWatcher

_ROUNDING = Tolerance(rtol=1e-5, atol=1e-7)


@dataclass(frozen=True)
class Effort:
    """What a run from the start does. A resume's work is its share of this."""

    graph_nodes: int
    writes: int


@dataclass(frozen=True)
class Record:
    timelines: list[list[CrashPoint]]  # one for each recorded run
    effort: Effort  # on as many ranks as will resume


class Unbroken:
    """Runs the job from an empty directory on `size` ranks, and keeps what it returned."""

    def __init__(self, job: ResumableJob, size: int, tolerance: Tolerance) -> None:
        __tracebackhide__ = True
        self._job, self._size, self._tolerance = job, size, tolerance
        self._scanner = Scanner(job.root)
        self._empty = job.empty_state()
        # Nothing watches this run. A template may be forked for it, which a thread would prevent.
        self._expected = job.run(size, quiet=False).results
        if reason := results.why_unfit(self._expected):
            raise BadInput(reason)

    def difference(self, ending: Ending, labels: str = "resumed: {}; unbroken: {}") -> str | None:
        """Describes how a run's results differ from the unbroken one's, or returns None."""
        text = results.first_difference(ending.results, self._expected, self._tolerance, labels)
        if text and not results.first_difference(ending.results, self._expected, _ROUNDING, labels):
            text += (
                f"\nAll values agree within rtol={_ROUNDING.rtol:g}, atol={_ROUNDING.atol:g}. Give "
                "those if only the order of a sum has changed, as it does when torch's DDP "
                "restarts on three or more ranks."
            )
        return text

    def record(self, resume_size: int, show: Callable[[str], None]) -> Record:
        """Records runs until each writer has been the slowest in one."""
        __tracebackhide__ = True
        show("recording run 1")
        first, effort = self._record(None)
        if not any(e.kind == stat.S_IFREG and e.blocks for point in first for e in point.state):
            raise BadInput(
                "train saves nothing in its directory, so there is nothing to resume from: have "
                "it write its checkpoints under the path that it gets as its second argument"
            )
        timelines = [first]
        # The last writer went last, which is enough for a main thread.
        last = max(_writers(timelines))
        done = set() if last.background else {last}
        while waiting := _writers(timelines) - done:
            show(f"recording run {len(timelines) + 1}")
            done.add(min(waiting))
            timelines.append(self._record(min(waiting))[0])
        if resume_size != self._size:
            effort = self._run_on(resume_size)
        return Record(timelines, effort)

    def _record(self, slow: Writer | None) -> tuple[list[CrashPoint], Effort]:
        __tracebackhide__ = True
        states.restore(self._empty, self._job.root)
        recorder = Recorder(self._job.root, self._scanner, self._size, slow)
        timing = "higher ranks and background threads were slow to change files"
        if slow:
            timing = f"{report.name_writer(slow)} was slow to change files"
        try:
            ending = self._job.run(self._size, recorder)
        except RankFailure as failure:
            if not recorder.has_ranks:
                raise  # they could not be watched, and say why
            raise RankFailure(
                f"{failure}\n\nThis run was unbroken, like an earlier one that passed. In this "
                f"one, {timing}, so a barrier or a wait may be missing.",
                failure.rank,
            ) from None
        recorder.finish()
        if difference := self.difference(ending, "one run: {}; another: {}"):
            raise BadInput(
                f"two unbroken runs differ, so a resumed one cannot be judged: {difference}\n"
                "Seed every generator, and return nothing that depends on the time. For kernels "
                "that are not deterministic, give rtol and atol. If none of that applies, look for "
                f"a race: in one of the runs, {timing}."
            )
        timeline = list(crash_points.timeline(recorder.changes))
        return timeline, Effort(ending.graph_nodes, recorder.writes)

    def _run_on(self, size: int) -> Effort:
        __tracebackhide__ = True
        states.restore(self._empty, self._job.root)
        watcher = FileWatcher(self._job.root)
        ending = self._job.run(size, watcher)
        if difference := self.difference(ending, f"world of {size}: {{}}; of {self._size}: {{}}"):
            raise BadInput(
                f"unbroken runs in worlds of {self._size} and of {size} differ, so a resumed one "
                f"cannot be judged: {difference}\n"
                "For resume_size, keep the global batch the same at any size, return whole "
                "tensors and not shards, and give rtol and atol for the rounding of sums."
            )
        return Effort(ending.graph_nodes, watcher.writes)


def _writers(timelines: list[list[CrashPoint]]) -> set[Writer]:
    return {point.change.cause.writer for timeline in timelines for point in timeline}
