"""Passes on to pytest what ranks said beside their outcome, merged where they said the same."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings as warnings_module
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import pytest

from .._core.messages import FixtureShown, Phase, Stream, Subtest, Warned
from .._core.stacks import grouped, name_ranks, without_addresses
from .._item import pytest_private
from .._launch.plan import Result
from .._verdict.stranded import says_peer_left
from . import host, reports

T = TypeVar("T")
_TORCHS_LOG = re.compile(r"^.*c10d_logger\.py.*\n", re.MULTILINE)
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


def _extras(result: Result, kind: type[T]) -> list[tuple[int, T]]:
    return [(rank, extra) for rank, extra in result.extras if isinstance(extra, kind)]


def _reports(item: pytest.Item, result: Result, phase: Phase) -> Iterator[Any]:
    for record in result.run.ranks:
        if (done := record.phases.get(phase)) and done.report:
            yield reports.load(item.config, done.report)


def sections(item: pytest.Item, result: Result, phase: Phase, when: str) -> None:
    for record in result.run.ranks if item.config.getoption("capture", "no") != "no" else ():
        for stream in _STREAMS:
            text = result.output.text(record.rank, stream, [phase])
            item.add_report_section(when, f"{stream} rank {record.rank}", text)
    for record in result.run.ranks:
        log = result.output.text(record.rank, "log", [phase])
        # torch logs the error of a stranded rank, to which we give one line.
        log = _TORCHS_LOG.sub(lambda line: "" if says_peer_left(line[0]) else line[0], log)
        item.add_report_section(when, f"log rank {record.rank}", log.strip())
    for report in _reports(item, result, phase) if phase == "teardown" else ():
        new = [tuple(pair) for pair in report.user_properties]
        item.user_properties += [pair for pair in new if pair not in item.user_properties]


def other_sections(item: pytest.Item, result: Result) -> list[tuple[str, str]]:
    found = (tuple(pair) for r in _reports(item, result, "call") for pair in r.sections)
    return [(title, text) for title, text in dict.fromkeys(found) if "Captured" not in title]


def warnings(item: pytest.Item, result: Result) -> None:
    said = (warned for _, warned in _extras(result, Warned))
    for warned, *_ in grouped(said, lambda one: without_addresses(repr(one))):
        kind = getattr(sys.modules.get(warned.module), warned.category, None)
        text = warned.message if kind else f"{warned.category}: {warned.message}"
        message = warnings_module.WarningMessage(text, kind or Warning, warned.file, warned.line)
        arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest"}
        item.ihook.pytest_warning_recorded.call_historic(kwargs={**arguments, "location": None})


def fixtures(item: pytest.Item, result: Result, teardown: bool) -> None:
    shown = [pair for pair in _extras(result, FixtureShown) if pair[1].teardown == teardown]
    for same in grouped(sorted(shown, key=lambda pair: pair[0]), lambda pair: pair[1].text):
        host.write_line(item.config, f"{same[0][1].text} [{name_ranks({r for r, _ in same})}]")


def _message(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else "failed"


def _is_stranded(report: pytest.TestReport) -> bool:
    return report.failed and says_peer_left(_message(report))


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
    has_cause = any(record.failed or record.crashed for record in result.run.ranks) or any(
        report.failed and not _is_stranded(report) for same in merged.values() for _, report in same
    )
    for same in merged.values():
        if has_cause and any(_is_stranded(report) for _, report in same):
            # It never ended on those ranks, so only a failure of its own says anything of it.
            same = [pair for pair in same if pair[1].failed and not _is_stranded(pair[1])]
            if not same:
                continue
        _, report = max(same, key=lambda pair: (pair[1].failed, pair[1].skipped))
        if report.failed:
            failures += 1
            failed = (pair for pair in same if pair[1].failed)
            alike = grouped(failed, lambda pair: without_addresses(_message(pair[1])))
            whos = [name_ranks(rank for rank, _ in group) for group in alike]
            crash = getattr(report.longrepr, "reprcrash", None)
            path, line = (crash.path, crash.lineno) if crash else (str(item.path), 0)
            message = f"{whos[0]}: {_message(report)}"
            parts: list[object] = []
            for who, group in zip(whos, alike, strict=True):
                gap = "\n" if parts else ""
                parts += [f"{gap}{who} failed", group[0][1].longrepr]
            report.longrepr = pytest_private.failure_repr(parts, path, line, message)
        elif isinstance(report.longrepr, list):  # JSON has no tuples
            report.longrepr = tuple(report.longrepr)
        pytest_private.readdress(report, item)
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            item.ihook.pytest_runtest_logreport(report=report)
    return failures
