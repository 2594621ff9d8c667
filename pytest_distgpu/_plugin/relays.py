"""Passes on to pytest what ranks said beside their outcome, merged where they said the same."""

from __future__ import annotations

import contextlib
import sys
import warnings as warnings_module
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import pytest

from .. import _pytest_private
from .._launch.plan import Result
from .._messages import FixtureShown, Phase, Stream, Subtest, Warned
from .._verdict.stacks import grouped, name_ranks
from . import host, reports

T = TypeVar("T")
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


def _extras(result: Result, kind: type[T]) -> list[tuple[int, T]]:
    return [(rank, extra) for rank, extra in result.extras if isinstance(extra, kind)]


def _reports(item: pytest.Item, result: Result, phase: Phase) -> Iterator[tuple[int, Any]]:
    for record in result.run.ranks:
        if (done := record.phases.get(phase)) and done.report:
            yield record.rank, reports.load(item.config, done.report)


def sections(item: pytest.Item, result: Result, phase: Phase, when: str) -> None:
    for record in result.run.ranks if item.config.getoption("capture", "no") != "no" else ():
        for stream in _STREAMS:
            text = result.output.text(record.rank, stream, [phase])
            item.add_report_section(when, f"{stream} rank {record.rank}", text)
    for rank, report in _reports(item, result, phase):
        item.add_report_section(when, f"log rank {rank}", report.caplog)
        if phase == "teardown":
            new = [tuple(pair) for pair in report.user_properties]
            item.user_properties += [pair for pair in new if pair not in item.user_properties]


def other_sections(item: pytest.Item, result: Result) -> list[tuple[str, str]]:
    found = (tuple(pair) for _, r in _reports(item, result, "call") for pair in r.sections)
    return [(title, text) for title, text in dict.fromkeys(found) if "Captured" not in title]


def warnings(item: pytest.Item, result: Result) -> None:
    for warned in dict.fromkeys(warned for _, warned in _extras(result, Warned)):
        kind = getattr(sys.modules.get(warned.module), warned.category, None)
        text = warned.message if kind else f"{warned.category}: {warned.message}"
        message = warnings_module.WarningMessage(text, kind or Warning, warned.file, warned.line)
        arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest"}
        item.ihook.pytest_warning_recorded.call_historic(kwargs={**arguments, "location": None})


def fixtures(item: pytest.Item, result: Result, teardown: bool) -> None:
    shown = [pair for pair in _extras(result, FixtureShown) if pair[1].teardown == teardown]
    for same in grouped(sorted(shown, key=lambda pair: pair[0]), lambda pair: pair[1].text):
        host.write_line(item.config, f"{same[0][1].text} [{name_ranks({r for r, _ in same})}]")


def subtests(item: pytest.Item, result: Result) -> int:
    """Logs one report for each subtest, and counts those that failed."""
    seen: Counter[tuple[int, str]] = Counter()
    merged: dict[tuple[str, int], list[tuple[int, pytest.TestReport]]] = {}
    for rank, subtest in sorted(_extras(result, Subtest), key=lambda pair: pair[0]):
        seen[rank, subtest.title] += 1
        report = reports.load(item.config, subtest.report)
        merged.setdefault((subtest.title, seen[rank, subtest.title]), []).append((rank, report))
    failures = 0
    capture: Any = item.config.pluginmanager.getplugin("capturemanager")
    for same in merged.values():
        _, report = max(same, key=lambda pair: (pair[1].failed, pair[1].skipped))
        if report.failed:
            failures += 1
            who = name_ranks(rank for rank, other in same if other.failed)
            crash = getattr(report.longrepr, "reprcrash", None)
            path, line = (crash.path, crash.lineno) if crash else (str(item.path), 0)
            message = f"{who}: {crash.message if crash else 'failed'}"
            parts = [f"{who} failed", report.longrepr]
            report.longrepr = _pytest_private.failure_repr(parts, path, line, message)
        elif isinstance(report.longrepr, list):  # JSON has no tuples
            report.longrepr = tuple(report.longrepr)
        _pytest_private.readdress(report, item)
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            item.ihook.pytest_runtest_logreport(report=report)
    return failures
