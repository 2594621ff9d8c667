"""Takes a test's place in the pytest process, so that other plugins see one ordinary test."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from .._core.clock import clock
from .._core.errors import BadInput, RankFailure
from .._core.messages import Event
from .._item import pytest_private
from .._launch.plan import Result
from .._verdict import stray_errors
from .._verdict.judge import Verdict, judge
from . import relays, reports
from .reports import When


class StandIn:
    """Replaces a test's setup, call and teardown in the pytest process.

    The ranks run all three phases during our setup. Each of our phases then reports its own.
    """

    def __init__(self, item: pytest.Item, launch: Callable[[], Result], jitter: int | None) -> None:
        self._item, self._launch, self._jitter = item, launch, jitter
        self._result: Result | None = None
        self._refusal: str | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._durations: dict[str, float] = {}
        self._failed_subtests = 0
        self._stray_events: Sequence[Event] = ()
        self._raised: BaseException | None = None
        self._end_of_run: BaseException | None = None
        self._restore_xfail: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        patches = {"setup": self._setup, "runtest": self._call, "teardown": self._teardown}
        vars(self._item).update(patches)
        try:
            yield
        finally:
            for name in patches:
                del vars(self._item)[name]

    def _setup(self) -> None:
        __tracebackhide__ = True
        self._result, self._refusal, self._verdicts, self._durations = None, None, {}, {}
        self._restore_xfail = pytest_private.save_xfail(self._item)
        began = clock()
        try:
            result = self._result = self._launch()
        except BadInput as refusal:
            self._refusal = str(refusal)
            return
        except (KeyboardInterrupt, pytest.exit.Exception) as end:
            self._end_of_run = end
            return
        finally:
            self._hide_function()
        if result.quit:
            self._end_of_run = pytest.exit.Exception("Quitting debugger")
            return
        verdict, teardown = judge(result.run)
        self._verdicts = {verdict.phase: verdict, "teardown": teardown}
        self._durations = _durations(result, clock() - began)
        self._stray_events = result.extras
        relays.warnings(self._item, result)
        relays.fixtures(self._item, result, teardown=False)
        self._report_phase("setup")

    def _hide_function(self) -> None:
        # hypothesis's hooks would set up the test's fixtures here, for their health checks.
        item: Any = self._item
        if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
            function, item.obj = item.obj, lambda: None
            item.addfinalizer(lambda: setattr(item, "obj", function))

    def _end_run_if_asked(self) -> None:
        """Raises the Ctrl-C or the `pytest.exit()` that came during the launch.

        It is put off until after setup, since `tmp_path` needs that phase's report to be torn down.
        """
        __tracebackhide__ = True
        if end := self._end_of_run:
            self._result = self._end_of_run = None
            raise end

    def _call(self) -> None:
        __tracebackhide__ = True
        self._end_run_if_asked()
        if self._result is None:
            self._raised = RankFailure(self._refusal or "")
            raise self._raised
        self._failed_subtests = relays.subtests(self._item, self._result)
        self._report_phase("call")
        self._warn_of_stray_errors()

    def _teardown(self) -> None:
        __tracebackhide__ = True
        self._end_run_if_asked()
        if self._result is not None:
            self._restore_xfail()  # the call's report has dropped the mark's `raises`
            relays.fixtures(self._item, self._result, teardown=True)
            self._report_phase("teardown")
            self._warn_of_stray_errors()  # if the test did not pass, they are still to be told

    def _warn_of_stray_errors(self) -> None:
        __tracebackhide__ = True
        events, self._stray_events = self._stray_events, []
        try:
            stray_errors.warn(events)
        except Warning as error:  # under -W error
            self._raised, self._refusal = error, f"{type(error).__name__}: {error}"
            raise

    def _report_phase(self, when: When) -> None:
        """Passes on the ranks' output for a phase, and raises if the phase failed or skipped."""
        __tracebackhide__ = True
        assert self._result is not None
        verdict = self._verdicts.get(when)
        ends_here = when == "setup" and verdict is not None
        for phase in ("setup", "call") if ends_here else (when,):
            relays.sections(self._item, self._result, phase, when)
        if verdict and verdict.outcome == "skipped":
            self._raised = pytest_private.skip_at_item(verdict.causes[0].summary)
        elif verdict and verdict.outcome == "failed":
            self._raised = reports.exception(verdict)
        elif when == "call" and self._failed_subtests:
            plural = "s" if self._failed_subtests > 1 else ""
            self._refusal = f"contains {self._failed_subtests} failed subtest{plural}"
            self._raised = RankFailure(self._refusal)
        else:
            return
        raise self._raised

    def raised(self, call: pytest.CallInfo[None]) -> bool:
        return call.excinfo is not None and call.excinfo.value is self._raised

    def make_report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        """Builds a phase's report from the ranks' verdict.

        Returns None, so that pytest builds it, if the error is this process's own.
        """
        if call.excinfo is not None and not self.raised(call):
            return None
        item, verdict = self._item, self._verdicts.get(call.when)
        plain = pytest.CallInfo.from_call(lambda: None, call.when)
        report = pytest.TestReport.from_item_and_call(item, plain)
        report.start, report.stop = call.start, call.stop
        own_time = 0.0 if call.when == "setup" and self._durations else call.duration
        report.duration = own_time + self._durations.get(call.when, 0.0)
        if call.excinfo is None:
            if call.when == "call" and self._result:
                reports.note_unexpected_pass(item, self._result)
        elif verdict and verdict.outcome != "passed":
            assert self._result is not None
            reports.fill(report, item, verdict, self._jitter, self._result.route)
        else:
            # No xfail hides a test that never ran.
            if self._result is None:
                pytest_private.set_xfail(item, None)
            reports.refuse(report, item, self._refusal or "", named=self._result is None)
        if self._result and call.when == "call":
            report.sections += relays.other_sections(item, self._result)
        return report


def _durations(result: Result, total: float) -> dict[str, float]:
    """Splits the launch's `total` seconds between the three phases.

    Setup includes what came before the ranks: fixtures here, loading, and waiting for a lease.
    """

    def longest(when: When) -> float:
        phases = (record.phases.get(when) for record in result.run.ranks)
        return max((done.duration for done in phases if done), default=0.0)

    teardown = longest("teardown")
    call = max(result.run.elapsed - longest("setup") - teardown, 0.0)
    return {"setup": max(total - call - teardown, 0.0), "call": call, "teardown": teardown}
