"""torch's `MultiProcContinuousTest`, whose ranks and group serve all the tests of a class.

torch's own code in the pytest process stays at work. Where it would start processes, it gets
stand-ins, and a test is launched when torch asks those for its result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..._core import environment
from ..._core.clock import clock
from ..._core.environment import ProcessEnv
from ..._core.messages import PhaseDone
from ..._item.item_job import ItemJob
from ..._rank import errors, group, stray_errors
from ..._rank.context import Rank
from ..._verdict.judge import judge
from . import job, torch_harness
from .launching import SuiteTest


class ContinuousClasses:
    """Starts and ends the stand-ins of each class, and runs the current test on its ranks."""

    def __init__(self) -> None:
        self._test: SuiteTest | None = None
        self._process_env: ProcessEnv | None = None  # of the class that has stand-ins

    @contextlib.contextmanager
    def redirected(self, test: SuiteTest) -> Iterator[None]:
        """For all of the test's phases: some versions of torch start processes in setUpClass."""
        continuous = test.harness.continuous
        assert continuous is not None
        if obstacle := continuous.obstacle(test.item.cls):
            test.stays(obstacle)
            yield
            return

        def start(size: int) -> None:
            __tracebackhide__ = True
            test.check_size(size)
            self._process_env = environment.current()

            def end() -> None:
                test.services.launcher.end_kept_ranks()
                continuous.forget_workers(test.item.cls)

            workers = [_Worker(lambda: self._run(size), end)]
            workers += [_Worker(lambda: None, lambda: None) for _ in range(size - 1)]
            continuous.install_workers(test.item.cls, workers)

        self._test = test
        with continuous.spawning_by(test.item.cls, start):
            yield

    def _run(self, size: int) -> None:
        __tracebackhide__ = True
        test = self._test
        assert test is not None and self._process_env is not None
        test_id, owner = test.item.instance.id(), getattr(test.item.parent, "nodeid", "")
        result = test.launch(
            size, self._process_env, lambda item: ContinuousJob(item, test_id), keep_ranks_for=owner
        )
        verdict, _ = judge(result.run)
        test.raise_if_failed(verdict, result)
        if verdict.outcome == "skipped":
            reasons = {done.reason for r in result.run.ranks for done in r.phases.values()}
            lack_of_gpus = {test.harness.skips[code] for code in test.harness.gpu_skips}
            test.skip(verdict, for_lack_of_gpus=not reasons.isdisjoint(lack_of_gpus))


class _Worker:
    """Stands for one of torch's processes, and for its two queues."""

    pid = exitcode = None

    def __init__(self, run: Callable[[], None], end: Callable[[], None]) -> None:
        self._run, self._end = run, end
        self._test_id: str | None = None

    def put(self, test_id: str | None) -> None:
        self._test_id = test_id

    def get(self, timeout: float | None = None) -> str | None:
        """Raises a failure. Were it returned, torch would skip the rest of the class."""
        __tracebackhide__ = True
        self._run()
        return self._test_id

    def join(self, timeout: float | None = None) -> None:
        self._end()

    def is_alive(self) -> bool:
        return True


@dataclass
class _RankState:
    """What a rank keeps from one test of its class to the next."""

    process_env: ProcessEnv | None = None  # as the last test left it
    skip: PhaseDone | None = None  # opening the group skipped, and so do all tests


_state = _RankState()


@dataclass(frozen=True)
class ContinuousJob:
    """Runs one test as torch's worker would. A rank's first job opens the class's group."""

    item: ItemJob
    test_id: str

    def run(self, rank: Rank) -> int:
        rank.keeps_state = True
        try:
            item = self.item.prepare(rank)
            harness = torch_harness.harness()
            assert harness is not None and harness.continuous is not None
            if _state.process_env:
                environment.apply(_state.process_env)
            else:
                job.resemble_a_spawned_process(rank, "spawn")
        except BaseException as error:
            rank.report(errors.outcome_of("setup", error))
            return 0
        stray_errors.start()
        rank.report(PhaseDone("setup", "passed"))
        began, opened, done = clock(), bool(_state.process_env), PhaseDone("call", "passed")
        skip = _state.skip
        try:
            if not opened:
                # Beside the job's directory, not in it: the group outlasts this job.
                file = f"{os.path.dirname(rank.start.directory)}/rendezvous"
                place = rank.start.rank, rank.start.world_size
                harness.continuous.open(item.cls, *place, file, rank.start.timeout)
                opened = True
            if not skip:
                harness.continuous.run(item.cls, self.test_id)
                group.await_gpu()
        except BaseException as error:
            if skip := _skip_of(error, harness):
                _state.skip = None if opened else skip
            else:
                done = job.failure(item, rank, error, _early_exit(error))
        _state.process_env = environment.current()
        rank.report(dataclasses.replace(skip or done, duration=clock() - began))
        rank.report(PhaseDone("teardown", "passed"))
        return 0


def _skip_of(error: BaseException, harness: torch_harness.Harness) -> PhaseDone | None:
    if isinstance(error, SystemExit):
        reason = harness.skips.get(errors.exit_code(error))
        return PhaseDone("call", "skipped", reason=reason) if reason else None
    done = errors.outcome_of("call", error)
    return done if done.outcome == "skipped" else None


def _early_exit(error: BaseException) -> str | None:
    if isinstance(error, SystemExit):
        return f"exited with code {errors.exit_code(error)} before the test ended"
    return None
