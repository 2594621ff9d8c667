"""The text of a failure: the crash point, what the directory held, and what went wrong."""

from __future__ import annotations

import os
import stat
import textwrap

from .._core import stacks
from .crash_points import CrashPoint
from .job import DIRECTORY
from .recording import Change, Writer
from .states import PathEntry, State

_LISTED = 24  # entries of the directory


def name_writer(writer: Writer) -> str:
    if writer.background:
        return f"a background thread or child process of rank {writer.rank}"
    return f"rank {writer.rank}"


def crash(point: CrashPoint) -> str:
    """Describes a crash point from which the job does not resume."""
    lines = [f"the job does not resume from a crash {_moment(point)}"]
    if point.following:
        lines.append(f"  and before {_event(point.following)}")
    if stack := stacks.format_stack(point.change.cause.frames):
        lines += ["", "The crash point:", stack]
    return "\n".join(lines)


def outcome(state: State, failure: str) -> str:
    """Describes a state, and the failure of the resume from it."""
    held, failure = textwrap.indent(listing(state), "  "), textwrap.indent(failure, "  ")
    return f"The directory held:\n{held}\n\nThe resumed run:\n{failure}"


def _moment(point: CrashPoint) -> str:
    cause = point.change.cause
    if point.torn:
        what = f"was writing {_shown(cause.written or '')}"
        return f"while {name_writer(cause.writer)} {what}{stacks.at(cause.frames)}"
    return f"after {_event(point.change)}"


def listing(state: State) -> str:
    """Lists the files and the empty folders. Of too many, it shows the newest."""
    parents = {os.path.dirname(entry.path) for entry in state}
    entries = [entry for entry in state if entry.path not in parents]
    if [entry.path for entry in entries] in ([], [DIRECTORY]):
        return "nothing" if entries else "nothing, and did not exist"
    newest = set(sorted(entries, key=lambda entry: entry.modified)[-_LISTED:])
    lines = [_line(entry) for entry in entries if entry in newest]
    if len(entries) > _LISTED:
        lines.append(f"... and {len(entries) - _LISTED} older ones")
    return "\n".join(lines)


def _line(entry: PathEntry) -> str:
    name = os.path.relpath(entry.path, DIRECTORY)
    if entry.kind == stat.S_IFDIR:
        return f"{name}/  (empty)"
    if entry.kind == stat.S_IFLNK:
        return f"{name} -> {os.fsdecode(entry.content)}"
    return f"{name}  ({entry.size:,} bytes)"


def _shown(path: str) -> str:
    if path == DIRECTORY:
        return "its directory"
    return repr(os.path.relpath(path, DIRECTORY))


def _event(change: Change) -> str:
    return f"{name_writer(change.cause.writer)} {_effect(change)}{stacks.at(change.cause.frames)}"


def _effect(change: Change) -> str:
    """Says what a change did, from its two states."""
    if change.cause.written:
        return f"wrote to {_shown(change.cause.written)}"
    before = {entry.path: entry for entry in change.before}
    after = {entry.path: entry for entry in change.after}
    gone = [entry for entry in change.before if entry.path not in after]
    new = [entry for entry in change.after if before.get(entry.path) != entry]
    if gone:
        for entry in change.after:
            was_there = entry.path in before and before[entry.path].inode == entry.inode
            if entry.inode == gone[0].inode and not was_there:
                return f"renamed {_shown(gone[0].path)} to {_shown(entry.path)}"
        return f"removed {_shown(gone[0].path)}"
    if new[0].path not in before:
        return f"created {_shown(new[0].path)}"
    if not new[0].size:
        return f"emptied {_shown(new[0].path)}"
    return f"changed {_shown(new[0].path)}"
