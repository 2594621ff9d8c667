"""`--distgpu-torch-suites`: tests of torch's `MultiProcessTestCase` run on our ranks.

As under torch's harness, the test case lives in the pytest process, with its setUp and tearDown.
Starting its processes only takes notes. The ranks run when it joins them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import pickle
import unittest
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from ..._core import environment
from ..._core import settings as _settings
from ..._core.environment import ProcessEnv
from ..._core.errors import BadInput
from ..._core.messages import PhaseDone
from ..._core.policy import Policy
from ..._core.settings import Keywords, Settings
from ..._launch.devices.choice import Needs, Placement
from ..._launch.plan import Result
from ..._plugin import relays, reports, requirements
from ..._plugin.coordinator import Coordinator
from ..._plugin.hookspecs import hookimpl
from ..._plugin.requirements import Requirements
from ..._verdict.judge import Verdict, judge
from ..._verdict.records import RankRecord
from . import torch_harness
from .job import SuiteJob
from .torch_harness import Harness

# As under torch's harness: ranks set up no fixture, and meet in a file of this machine.
_TORCHS_HARNESS = Policy(
    torchrun_variables=False,
    may_span_nodes=False,
    may_reuse_ranks=False,
    all_fixtures_per_rank=True,
    params_from_pytest=False,
)


class RanksFailed(RuntimeError):
    """A failed verdict. It is a RuntimeError, as under torch's harness: a test may expect one."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"{verdict.causes[0].summary}\n\n{verdict.text}")
        self.verdict = verdict


@hookimpl
def distgpu_configure(coordinator: Coordinator) -> None:
    coordinator.register(TorchSuites(coordinator), "distgpu-torch-suites")


def _harness_of(item: pytest.Item) -> Harness | None:
    cls = item.cls if isinstance(item, pytest.Function) else None
    if cls is None or not issubclass(cls, unittest.TestCase):
        return None
    harness = torch_harness.harness()
    return harness if harness and issubclass(cls, harness.base) else None


class TorchSuites:
    """A plugin that redirects each test of torch's harness to our launcher."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._last_size = 1  # the best guess at the next: a size is known only after setUp

    @hookimpl(tryfirst=True)  # such a class is never an unmarked test
    def distgpu_requirements(self, item: pytest.Item, settings: Settings) -> Requirements | None:
        if _harness_of(item) is None:
            return None
        marked = requirements.read(item, settings)
        if marked and marked.needs.world_size:
            raise BadInput(
                "a MultiProcessTestCase starts its own ranks: drop the world_size mark or our "
                "with_comms, and give the class a world_size property"
            )
        wanted = marked or Requirements(Needs())
        return dataclasses.replace(wanted, expected_world_size=self._last_size)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            harness = torch_harness.harness()
        except BadInput as error:
            if hasattr(session.config, "workerinput"):
                return  # xdist cannot relay a usage error, so each test fails with the message
            raise pytest.UsageError(str(error)) from None
        if harness:
            harness.cache_sources({cls for i in session.items if (cls := getattr(i, "cls", None))})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        harness = None
        with contextlib.suppress(BadInput):  # the coordinator fails the test with it
            harness = _harness_of(item)
        if harness is None or not isinstance(item, pytest.Function):
            return (yield)
        test = _Test(self._coordinator, harness, item)
        try:
            with harness.redirected(item.instance, test.start, test.join, test.check):
                return (yield)
        finally:
            self._last_size = len(test.processes) or self._last_size

    # Outermost, so that xfail has been applied, by the rules that hold without us.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if report.failed and isinstance(error, RanksFailed):
            reports.fill(report, item, error.verdict, self._coordinator.settings.jitter)
            if item.config.getoption("usepdb", False):
                call.excinfo = None  # the debugger has opened in the rank
        elif report.failed and isinstance(error, BadInput):
            reports.refuse(report, item, str(error), named=True)
        return report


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


class _Test:
    """Our side of one test: what takes the place of the harness's start, join and check."""

    def __init__(self, coordinator: Coordinator, harness: Harness, item: pytest.Function) -> None:
        self._coordinator, self._harness, self._item = coordinator, harness, item
        self._case: Any = item.instance
        self._say = functools.partial(coordinator.add_summary_lines, item)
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
            name = type(self._case).__name__
            how = "joins" if spawned else "starts"
            self._say(f"{{}} stayed on torch's launcher: {name} {how} its processes in its own way")
            return plain(proc)
        what = f"{type(self._case).__name__}.world_size"
        if size := int(self._case.world_size):  # torch passes a test with no processes
            _settings.world_size(what, size, self._coordinator.settings)
        self._process_env = environment.current()
        self._harness.start_quietly(plain, functools.partial(_Process, self._run))
        self.processes = list(self._case.processes)

    def join(self, plain: Callable[[object], None], fn: object) -> None:
        __tracebackhide__ = True
        if not self.processes:
            if not getattr(self._case, "processes", None):
                self._say("{} of torch's harness started no processes, and ran nothing")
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
        if verdict.outcome == "failed":
            expected = [cause.done.xfail if cause.done else None for cause in verdict.causes]
            if None not in expected:
                pytest.xfail(expected[0] or "")
            raise RanksFailed(verdict)
        if verdict.outcome == "skipped" and not self._is_unchecked(fn):
            self._skip(verdict)
        if self._listed:
            plain(fn, elapsed_time)

    def _is_unchecked(self, fn: object) -> bool:
        return fn in getattr(self._case, "skip_return_code_checks", ())

    def _skip(self, verdict: Verdict) -> None:
        __tracebackhide__ = True
        reason = verdict.causes[0].summary
        if any(process.exitcode in self._harness.gpu_skips for process in self.processes):
            fail = self._coordinator.settings.missing_gpu == "fail"
            self._say(f"{{}} {'failed' if fail else 'skipped'} for lack of GPUs")
            if fail:
                raise BadInput(f"{reason} (--distgpu-missing-gpu=fail)")
        raise unittest.SkipTest(reason)

    def _run(self) -> Result:
        __tracebackhide__ = True
        if self._result is None:
            with _in_process_env(self._process_env):
                self._result = self._launch()
            self._publish(self._result)
            if self._result.quit:
                pytest.exit("Quitting debugger")
        return self._result

    def _launch(self) -> Result:
        __tracebackhide__ = True
        coordinator, settings = self._coordinator, self._coordinator.settings
        first = self.processes[0]
        _, test_name, file_name, _ = first.args
        expected = self._listed or self._harness.judges_by_itself(self._case)
        method = multiprocessing.get_start_method(allow_none=True)
        wanted = Requirements(
            Needs(len(self.processes)),
            Keywords(timeout=settings.timeout or self._harness.timeout(self._case)),
            dataclasses.replace(_TORCHS_HARNESS, exit_is_no_fault=expected),
            wrap_job=lambda job: SuiteJob(job, test_name, file_name, first.kwargs, method),
        )
        # These suites count the GPUs and choose among them, so they get them all.
        gpus = 0 if settings.device == "cpu" else len(coordinator.inventory().gpus)
        placement = Placement("cuda" if gpus else "cpu", "gloo", gpus)
        result = coordinator.runner.launch(
            self._item,
            wanted,
            placement,
            next_world_size=len(self.processes),
        )
        self._say(f"{{}} of torch's harness, start: {result.route}", *result.summary_lines)
        for record in result.run.ranks:
            self._read_skip_code(record)
        return result

    def _read_skip_code(self, record: RankRecord) -> None:
        """A rank that left by `os._exit` has said nothing but its code."""
        reason = self._harness.skips.get(record.exited.code) if record.exited else None
        if reason and record.crashed and record.phase == "call":
            record.phases["call"] = PhaseDone("call", "skipped", reason=reason)
            record.stopped = True  # so its exit is no crash

    def _publish(self, result: Result) -> None:
        self._case.pid_to_pipe = {}
        for process, record in zip(self.processes, result.run.ranks, strict=True):
            setup = record.phases.get("setup")
            process.pid = pickle.loads(setup.value) if setup and setup.value else None
            process.exitcode = record.exited.code if record.exited else None
            self._case.pid_to_pipe[process.pid] = _Pipe(record)
        for phase in ("setup", "call", "teardown"):
            relays.sections(self._item, result, phase, "call")


@contextlib.contextmanager
def _in_process_env(process_env: ProcessEnv) -> Iterator[None]:
    """A process gets the environment of the moment at which it is started."""
    now = environment.current()
    environment.apply(process_env)
    try:
        yield
    finally:
        environment.apply(now)
