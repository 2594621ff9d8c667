"""The one report of a race: with a call that was not waited for, or between two streams."""

from __future__ import annotations

import linecache

from .._core.stacks import short_path
from .call_text import WAYS_OUT_ON_GLOO, Finding
from .log_format import Access, Line, Race

_LIBRARY_LINES = 3  # that are shown beneath the user's
_FIXES = {
    "wait": "Keep the handle that the call returns, and call its wait() before the access.",
    "streams": "Make the second stream wait for the first, with wait(), wait_stream() or an event.",
    "host": "Call synchronize() on that stream, or on an event recorded after the copy, first.",
    "freed": (
        "Call record_stream() on the freed tensor with the stream that uses it, or make the\n"
        "stream that allocated it wait for that one before it is freed."
    ),
}
_WAYS_OUT = (
    "For a race in a library that you cannot fix, name its package in the ini option\n"
    "distgpu_allow_races_in. strict=False turns this check off for a test."
)


def race(rank: int | None, found: Race) -> Finding:
    """The report. With no `rank`, it is for an exception in the process that raced."""
    describe = _missing_wait if found.kind == "wait" else _between_streams
    summary, lines = describe(rank, found)
    lines += [*found.notes, "", _FIXES[found.kind], "", _WAYS_OUT]
    if found.rules == "stand-in":
        lines.append(WAYS_OUT_ON_GLOO)
    return Finding(summary, "\n".join(lines), () if rank is None else (rank,))


def allowed(found: Race, package: str) -> str:
    """The summary's line for a package's own race, with each access at its innermost place."""
    what = "a missing wait" if found.kind == "wait" else "a stream race"
    places = (f"{each.op} {_at(each.lines[-1:])}" for each in (found.earlier, found.later))
    return f"{what} in {package} failed no test: {' and '.join(places)}"


def _missing_wait(rank: int | None, found: Race) -> tuple[str, list[str]]:
    call, access = found.earlier, found.later
    role = "output" if call.verb == "writes" else "input"
    who = "the test" if rank is None else f"rank {rank}"
    summary = (
        f"missing wait(): {who} {access.verb} the {role} of {call.op} before waiting for it, "
        "which races with the call"
    )
    if found.rules != "gloo":
        summary += " on NCCL"
    where = f" on {access.stream}" if access.stream else ""
    return summary, [
        f"The call, {found.subject}, {_place(call, '')}",
        f"The access, {access.op}{where}, {_place(access, '')}",
    ]


def _between_streams(rank: int | None, found: Race) -> tuple[str, list[str]]:
    earlier, later = found.earlier, found.later
    what = f"a tensor ({found.subject}) that"
    if found.kind == "freed":
        what = f"a new tensor ({found.subject}), which can get freed memory that"
    doing = "writing" if earlier.verb == "writes" else "reading"
    summary = (
        f"stream race: {later.stream} {later.verb} {what} {earlier.stream} may still be {doing}"
    )
    lines = [] if rank is None else [f"On rank {rank}:"]
    for access in (earlier, later):
        lines.append(f"  {access.stream} {access.verb} it in {access.op} {_place(access, '  ')}")
    return summary, lines


def _at(lines: tuple[Line, ...]) -> str:
    if not lines:
        return "in a thread of torch's, as during backward()"
    return f"at {short_path(lines[0].file)}:{lines[0].number}"


def _place(access: Access, indent: str) -> str:
    """Where an access is, with its source and the lines of the library that it went through."""
    text = _at(access.lines)
    if access.via not in ("", access.op):
        text += f" in {access.via}()"
    for line in access.lines[:1]:
        if source := _source(line):
            text += f"\n    {source}"
    for line in access.lines[1:][-_LIBRARY_LINES:]:
        text += f"\n{indent}    in {line.function} {_at((line,))}: {_source(line)}"
    return text


def _source(line: Line) -> str:
    return linecache.getline(line.file, line.number).strip()
