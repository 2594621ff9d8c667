"""torch's `MultiProcessTestCase`, which starts processes for each test.

As under torch's harness, the test case lives in the pytest process, with its setUp and tearDown.
Starting its processes only takes notes. The ranks run when it joins them.
"""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import pickle
from collections.abc import Callable
from typing import Any

from ..._core import environment
from ..._launch.plan import Result
from ..._verdict.judge import judge
from ..._verdict.records import RankRecord
from .job import SuiteJob
from .launching import RanksFailed, SuiteTest


class _Process:
    """Stands for a rank in `self.processes`. It has an id and an exit code once it has run."""

    def __init__(
        self, run: Callable[[], object], name: str, args: Any, kwargs: Any, target: object
    ) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs
        self.pid: int | None = None
        self.exitcode: int | None = None
        self._run = run

    def join(self, timeout: float | None = None) -> None:
        self._run()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def start(self) -> None:
        """No process exists but during `join`, so there is none to start or to end."""

    terminate = kill = close = start


class _Pipe:
    """Stands for the end of a rank's pipe in `self.pid_to_pipe`."""

    def __init__(self, record: RankRecord) -> None:
        done = record.phases.get("call")
        self._sent: list[object] = pickle.loads(done.value) if done and done.value else []

    def poll(self, timeout: float | None = 0) -> bool:
        return bool(self._sent)

    def recv(self) -> object:
        if not self._sent:
            raise EOFError
        return self._sent.pop(0)

    def close(self) -> None:
        self._sent.clear()


class ProcessEachTest:
    """Our side of one test: what takes the place of the harness's start, join and check."""

    def __init__(self, test: SuiteTest) -> None:
        self._test, self._harness = test, test.harness
        self._case: Any = test.item.instance
        self.processes: list[_Process] = []
        self._process_env = environment.current()
        self._result: Result | None = None
        self._listed = False  # among the class's special or unchecked return codes
        self._checked = False

    def start(self, plain: Callable[[object], None], proc: object) -> None:
        __tracebackhide__ = True
        self.processes, self._result = [], None
        # Such a class may talk to its processes while they run, or count on a fork of itself.
        spawned = proc is multiprocessing.get_context("spawn").Process
        if not spawned or self._harness.joins_by_itself(self._case):
            self._test.stays(f"{'joins' if spawned else 'starts'} its processes in its own way")
            return plain(proc)
        if size := int(self._case.world_size):  # torch passes a test with no processes
            self._test.check_size(size)
        self._process_env = environment.current()
        self._harness.start_quietly(plain, functools.partial(_Process, self._run))
        self.processes = list(self._case.processes)

    def join(self, plain: Callable[[object], None], fn: object) -> None:
        __tracebackhide__ = True
        if not self.processes:
            if not getattr(self._case, "processes", None):
                self._test.say("{} of torch's harness started no processes, and ran nothing")
            return plain(fn)
        special = getattr(self._case, "special_return_code_checks", {})
        self._listed = fn in special or self._is_unchecked(fn)
        run = self._run().run
        self._harness.check_return_codes(self._case, fn, run.elapsed)
        if not self._checked:  # an override has judged the exit codes, which cannot tell a hang
            verdict, _ = judge(run)
            if verdict.outcome == "failed" and verdict.causes[0].done is None:
                raise RanksFailed(verdict)

    def check(self, plain: Callable[..., None], fn: object, elapsed_time: float) -> None:
        __tracebackhide__ = True
        if not self.processes:
            return plain(fn, elapsed_time)
        self._checked = True
        run = self._run().run
        policy = dataclasses.replace(run.policy, exit_is_no_fault=self._listed)
        verdict, _ = judge(dataclasses.replace(run, policy=policy))
        self._test.raise_if_failed(verdict, self._run())
        if verdict.outcome == "skipped" and not self._is_unchecked(fn):
            codes = {process.exitcode for process in self.processes}
            self._test.skip(verdict, for_lack_of_gpus=not codes.isdisjoint(self._harness.gpu_skips))
        if self._listed:
            plain(fn, elapsed_time)

    def _is_unchecked(self, fn: object) -> bool:
        return fn in getattr(self._case, "skip_return_code_checks", ())

    def _run(self) -> Result:
        __tracebackhide__ = True
        if self._result is None:
            first = self.processes[0]
            _, test_name, file_name, _ = first.args
            method = multiprocessing.get_start_method(allow_none=True)
            self._result = self._test.launch(
                len(self.processes),
                self._process_env,
                lambda job: SuiteJob(job, test_name, file_name, first.kwargs, method),
                exit_is_no_fault=self._listed or self._harness.judges_by_itself(self._case),
            )
            self._publish(self._result)
        return self._result

    def _publish(self, result: Result) -> None:
        self._case.pid_to_pipe = {}
        for process, record in zip(self.processes, result.run.ranks, strict=True):
            setup = record.phases.get("setup")
            process.pid = pickle.loads(setup.value) if setup and setup.value else None
            process.exitcode = record.exited.code if record.exited else None
            self._case.pid_to_pipe[process.pid] = _Pipe(record)
