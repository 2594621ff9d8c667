"""A verdict as a pytest report."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
from typing import Any, Literal

import pytest

from .._core.errors import RankFailure
from .._core.stacks import user_frame
from .._item import pytest_private
from .._launch.plan import Result
from .._launch.template.route import StartMethod, StartRoute
from .._verdict.judge import Cause, Verdict

When = Literal["setup", "call", "teardown"]
# pytest or pluggy would act on these, were we to raise one.
_SPECIAL = ("SkipTest", "Exit", "BdbQuit", "StopIteration", "BaseExceptionGroup")
_NO_GPU = "No CUDA GPUs are available"
_NO_GPU_ADVICE = (
    "Ranks that run on CPU are shown no GPU. Put tensors on with_comms.device, or share one GPU "
    'with the marks gpu(1) and world_size(n, backend="gloo").'
)
_IMPORTED_AGAIN = (
    "{file} was imported again for its ranks, whose start is {route}.\nWhat it makes on import, "
    "such as a temporary directory, differs from what fixtures in the pytest process see."
)


def load(config: pytest.Config, serialized: str) -> pytest.TestReport:
    report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(serialized))
    assert isinstance(report, pytest.TestReport)
    return report


def exception(verdict: Verdict) -> Exception:
    """Makes an exception that resembles the rank's, for plugins that go by its type or text."""
    cause = verdict.causes[0]
    if cause.done and (error := cause.done.error):
        kind = getattr(sys.modules.get(error.module), error.name, None)
        is_plain = isinstance(kind, type) and issubclass(kind, Exception)
        if not is_plain or any(base.__name__ in _SPECIAL for base in kind.__mro__):  # type: ignore[union-attr]
            kind = Exception
        text = error.message.removeprefix(f"{error.name}: ")
        with contextlib.suppress(Exception):  # not every class can be derived from
            alike: Any = type(error.name, (kind,), {"__str__": lambda self: text})  # type: ignore[arg-type]
            return alike.__new__(alike)  # type: ignore[no-any-return]
    return RankFailure(cause.summary, cause.ranks[0] if cause.ranks else None)


def fill(
    report: pytest.TestReport,
    item: pytest.Item,
    verdict: Verdict,
    jitter: int | None,
    route: StartRoute | None = None,
) -> None:
    lead = verdict.causes[0]
    path, line = item_place(item)
    if verdict.outcome == "skipped":
        if isinstance(said := _longrepr(item, lead), list | tuple):
            path, line = said[:2]
        report.outcome, report.longrepr = "skipped", (path, line, f"Skipped: {lead.summary}")
        return
    parts: list[object] = []
    for cause in verdict.causes:
        parts.append(f"\n{cause.heading}" if parts else cause.heading)
        if cause.text:
            traceback = _longrepr(item, cause)
            parts.append(traceback if hasattr(traceback, "chain") else f"\n{cause.text}")
    notes = list(verdict.notes)
    if _NO_GPU in lead.summary:
        notes.append(_NO_GPU_ADVICE)
    if route and route.method is not StartMethod.FORK:
        notes.append(_IMPORTED_AGAIN.format(file=item.path.name, route=route))
    if jitter is not None:
        names = [n.name for n in item.listchain() if isinstance(n, pytest.Class | pytest.Item)]
        test = "::".join([os.path.relpath(item.path, item.config.invocation_params.dir), *names])
        notes.append(f"Repeat with: {shlex.join(['pytest', test, f'--distgpu-jitter={jitter}'])}")
    if notes:
        parts.append("\n" + "\n".join(notes))
    if frame := user_frame(lead.done.error.frames if lead.done and lead.done.error else ()):
        path, line = frame.file, frame.line
    report.outcome = "failed"
    report.longrepr = pytest_private.failure_repr(parts, path, line, lead.summary)
    _apply_xfail(item, verdict)


def _apply_xfail(item: pytest.Item, verdict: Verdict) -> None:
    """Marks the failure as expected, if an xfail covers every one of its causes."""
    reasons = [
        cause.done.xfail
        if cause.done
        else pytest_private.xfail_covering(item, RankFailure(cause.summary))
        for cause in verdict.causes
        if not cause.follows
    ]
    reason = None if None in reasons else f"{reasons[0]}{verdict.unfinished}"
    pytest_private.set_xfail(item, reason)


def refuse(report: pytest.TestReport, item: pytest.Item, reason: str, named: bool) -> None:
    text = f"{item.nodeid} did not run: {reason}" if named else reason
    report.outcome = "failed"
    report.longrepr = pytest_private.failure_repr([text], *item_place(item), reason)


def note_unexpected_pass(item: pytest.Item, result: Result) -> None:
    """Applies an xfail that only the ranks saw, by a fixture or a condition, to a passing test."""
    for record in result.run.ranks:
        if (done := record.phases.get("call")) and done.xfail is not None:
            pytest_private.set_xfail(item, done.xfail, done.strict)


def item_place(item: pytest.Item) -> tuple[str, int]:
    """The file and the line of a test, for a report."""
    path, line, _ = item.reportinfo()
    return str(path), (line or 0) + 1


def _longrepr(item: pytest.Item, cause: Cause) -> object:
    return (
        load(item.config, cause.done.report).longrepr if cause.done and cause.done.report else None
    )
