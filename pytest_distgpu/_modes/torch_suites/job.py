"""The job behind a test of torch's `MultiProcessTestCase`: its `_run`, as torch would call it."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import pytest

from ..._core.clock import clock
from ..._core.messages import PhaseDone
from ..._item import protocol
from ..._item.item_job import ItemJob
from ..._rank import errors, exits, stray_errors, streams
from ..._rank.context import Rank
from . import torch_harness


@dataclass(frozen=True)
class SuiteJob:
    """Calls a test case's `_run` in a rank.

    The value of its setup is the process id, and that of its call is what went into the pipe.
    """

    item: ItemJob
    test_name: str
    file_name: str
    keywords: dict[str, Any]
    start_method: str | None

    def run(self, rank: Rank) -> int:
        try:
            item = self.item.prepare(rank)
            resemble_a_spawned_process(rank, self.start_method)
            stray_errors.start()
            attempt = _Attempt(self, item, rank)
        except BaseException as error:
            rank.report(errors.outcome_of("setup", error))
            return 1
        rank.report(PhaseDone("setup", "passed", value=pickle.dumps(os.getpid())))
        code = attempt.run()
        rank.report(PhaseDone("teardown", "passed"))
        return code


def resemble_a_spawned_process(rank: Rank, start_method: str | None) -> None:
    import torch.distributed

    multiprocessing.current_process().name = f"process {rank.start.rank}"
    multiprocessing.set_start_method(start_method, force=True)
    # torch reads TORCH_DISTRIBUTED_DEBUG on import, and setUp may have set it since.
    torch.distributed.set_debug_level_from_env()  # type: ignore[attr-defined]
    # pytest's filters, such as `-W error`, never reach a process that torch starts.
    warnings.resetwarnings()
    for kind in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", kind)
    warnings._processoptions(sys.warnoptions)  # type: ignore[attr-defined]


def failure(
    item: pytest.Function,
    rank: Rank,
    error: BaseException,
    message: str | None = None,
    stranded: bool = False,
) -> PhaseDone:
    """A failed call, with pytest's report of it. Under `--pdb`, the debugger opens first."""

    def again() -> None:
        __tracebackhide__ = True
        raise error

    described = errors.describe(error, message=message)
    if stranded:
        described = dataclasses.replace(described, stranded=True)
    context = error.__context__
    call = pytest.CallInfo.from_call(again, "call")
    error.__context__ = context  # raising has chained it to the exit that it led to
    report = pytest.TestReport.from_item_and_call(item, call)
    serialized = protocol.serialized(item.config, report)
    if not described.stranded:
        protocol.post_mortem(item, rank, call, report)
    xfail = str(error) if isinstance(error, pytest.xfail.Exception) else None
    return PhaseDone("call", "failed", error=described, xfail=xfail, report=serialized)


class _Attempt:
    """Runs `_run`, and turns the way that it ends into an outcome and an exit code."""

    def __init__(self, job: SuiteJob, item: pytest.Function, rank: Rank) -> None:
        harness = torch_harness.harness()
        assert harness is not None
        self._job, self._item, self._rank, self._harness = job, item, rank, harness
        self._began = clock()
        self._pipes = multiprocessing.Pipe()  # both stay open: torch's thread listens on one
        self._sent: list[object] = []
        self._left_test: BaseException | None = None
        self._test_passed = False
        self._told: PhaseDone | None = None

    def run(self) -> int:
        job = self._job
        pipe: Any = self._pipes[1]
        pipe.send = self._sent.append  # nobody reads the other end, which a long text would fill
        self._watch_the_test()
        arguments = self._rank.start.rank, job.test_name, job.file_name, pipe
        try:
            self._harness.run(self._item.cls, *arguments, **job.keywords)
        except BaseException as error:
            return self._ended_by(error)
        self._tell(PhaseDone("call", "passed"))
        return 0

    def _watch_the_test(self) -> None:
        """Wraps `run_test` to report a failure at once: on its way out, `_run` may wait in vain."""
        run_test = self._harness.base.run_test

        def watched(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            try:
                run_test(*args, **kwargs)
            except BaseException as error:
                self._left_test = error
                if not self._is_expected(error):
                    self._tell(self._outcome(error))
                raise
            self._test_passed = True

        self._harness.base.run_test = watched

    def _ended_by(self, error: BaseException) -> int:
        code = self._code(error)
        if self._is_expected(error):
            _leave(error, code)
        if error is not self._left_test:
            if isinstance(error, SystemExit) and code == 0:
                self._tell(PhaseDone("call", "passed"))
            elif not self._told or self._told.outcome != "failed":
                self._tell(self._outcome(error))
        return code

    def _code(self, error: BaseException) -> int:
        if isinstance(error, SystemExit):
            return errors.exit_code(error)
        skipped = errors.outcome_of("call", error).outcome == "skipped"
        return self._harness.skip_code if skipped else 1

    def _is_expected(self, error: BaseException) -> bool:
        """Whether nothing but the exit code may speak of this ending."""
        code = self._code(error)
        if not self._job.item.policy.exit_is_no_fault or isinstance(error, pytest.fail.Exception):
            return False
        if isinstance(error, SystemExit) and code == 0:
            return error is self._left_test
        return code != self._harness.error_code and code not in self._harness.skips

    def _outcome(self, error: BaseException) -> PhaseDone:
        if not isinstance(error, SystemExit):
            done = errors.outcome_of("call", error)
            return done if done.outcome == "skipped" else self._failure(error)
        # run_test() exits from its `except` blocks, so the context is what the test raised.
        code, raised = self._code(error), error.__context__
        if code in self._harness.skips:
            said = raised and errors.outcome_of("call", raised).reason
            return PhaseDone("call", "skipped", reason=said or self._harness.skips[code])
        if code == self._harness.error_code and raised:
            return self._failure(raised)
        early = " before the test ended" if error is self._left_test else ""
        return self._failure(error, f"exited with code {code}{early}")

    def _failure(self, error: BaseException, message: str | None = None) -> PhaseDone:
        # Once the test has passed, `_run` waits for peers that may have skipped or failed.
        return failure(self._item, self._rank, error, message, stranded=self._test_passed)

    def _tell(self, done: PhaseDone) -> None:
        duration, value = clock() - self._began, pickle.dumps(self._sent)
        self._told = dataclasses.replace(done, duration=duration, value=value)
        self._rank.report(self._told)


def _leave(error: BaseException, code: int) -> NoReturn:
    """Exits at once, with no wait for peers: the test may be about how they take the loss."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    with contextlib.suppress(Exception):
        exits.run_handlers()
    streams.flush()
    exits.leave(code)
