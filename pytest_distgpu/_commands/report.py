"""What `distgpu run` prints at the end."""

from __future__ import annotations

from collections.abc import Sequence

from .._core import stacks
from .children import Child

_HEADINGS = ("rank", "peak memory", "collective", "calls", "bytes")
_ALIGNMENTS = "<<<>>"


def size(count: int) -> str:
    for unit, shift in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >> shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"


def _name(child: Child) -> str:
    return f"process {child.pid}" if child.rank is None else f"rank {child.rank}"


def tables(children: Sequence[Child], memory: int) -> list[str]:
    """A table for each job, and one for the other processes that used a GPU."""
    users = [child for child in children if child.rank is not None or child.usage.peaks]
    users.sort(key=lambda child: (child.job_number, child.rank))
    jobs = stacks.grouped(users, lambda child: child.job_number)
    found = []
    for job in jobs:
        rows = [_HEADINGS, *(row for child in job for row in _rows(child, memory))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, row, _ALIGNMENTS, widths)).rstrip() for row in rows
        ]
        if len(jobs) > 1:
            lines.insert(0, f"job {job[0].job_number}:" if job[0].job_number else "in no job:")
        found.append("\n".join(lines))
    return found


def _rows(child: Child, memory: int) -> list[tuple[str, ...]]:
    peaks = [
        f"{size(peak)} of {size(memory)} ({peak / memory:.0%}) on GPU {gpu}"
        for gpu, peak in sorted(child.usage.peaks.items())
    ] or ["no GPU memory"]
    calls = [(op, str(n), size(total)) for op, (n, total) in sorted(child.usage.calls.items())]
    calls = calls or [("none", "", "")]
    height = max(len(peaks), len(calls))
    names = [_name(child).removeprefix("rank "), *[""] * height]
    peaks += [""] * height
    calls += [("", "", "")] * height
    return [(names[index], peaks[index], *calls[index]) for index in range(height)]


def whereabouts(still: Sequence[tuple[Child, float]]) -> str:
    """Where the children stand that have made no collective for some seconds."""
    answered = [(child, child.snapshot, seconds) for child, seconds in still if child.snapshot]
    answered.sort(key=lambda one: (one[0].job_number, one[0].rank))
    lines = []
    for alike in stacks.grouped(answered, lambda one: (one[0].job_number, one[1].stack)):
        children, snapshots, seconds = zip(*alike, strict=True)
        who = ", ".join(map(_name, children))
        if children[0].job_number:
            who = stacks.name_ranks(child.rank for child in children)
        doing = "waiting for peers" if snapshots[0].waiting else "running"
        place = stacks.at(snapshots[0].stack)
        lines.append(f"{who} made no collective for {min(seconds):.0f} s, {doing}{place}:")
        lines.append(stacks.format_stack(snapshots[0].stack))
    return "\n".join(lines)
