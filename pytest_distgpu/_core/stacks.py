"""Stacks and rank lists, as a report shows them."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NoReturn, TypeVar

from .environment import PACKAGES, is_library
from .messages import Frame

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HARNESS = re.compile(r"/(_pytest|pluggy)/|/unittest/(case|suite)\.py$|runpy(\.py|>)$")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_SHOWN = 12
# In a default repr, in one whose middle pytest has cut out, and in a mock's.
_ADDRESS = re.compile(
    r"(?<= at )0x[0-9a-f]+|(0x|(?<=\.\.\.)x?)[0-9a-f]{4,}(?=>)|(?<= id=')\d+(?='>)"
)


def is_harness(file: str) -> bool:
    return file.startswith(_PACKAGE) or bool(_HARNESS.search(file))


def as_rank(serve: Callable[[], NoReturn]) -> NoReturn:
    """Calls `serve`, under a frame that marks where the rank's own stack begins.

    The frames outside it were inherited from the process that the rank was forked from.
    """
    serve()


def _rank_entry(frames: Sequence[Frame]) -> int | None:
    marker = as_rank.__code__.co_filename, as_rank.__code__.co_name
    return max((i for i, f in enumerate(frames) if (f.file, f.name) == marker), default=None)


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The frames that are neither the harness's nor those of the rank's ancestors."""
    return [frame for frame in frames[_rank_entry(frames) :] if not is_harness(frame.file)]


def short_path(file: str) -> str:
    if PACKAGES.search(file):
        return str(PACKAGES.split(file)[-1])
    try:
        return file.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return file


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    own = own_frames(frames)
    return next((f for f in reversed(own) if not is_library(f.file)), own[-1] if own else None)


def at(frames: Sequence[Frame]) -> str:
    frame = user_frame(frames)
    return f" at {short_path(frame.file)}:{frame.line}" if frame else ""


def format_stack(frames: Sequence[Frame]) -> str:
    own = own_frames(frames)
    lines = []
    for library, run in itertools.groupby(own[-_SHOWN * 4 :], lambda f: is_library(f.file)):
        found = list(run)
        if library and len(found) > 3:
            found = [found[0], Frame("", len(found) - 2, ""), found[-1]]
        for frame in found:
            if not frame.file:
                lines.append(f"  ... {frame.line} library frames")
                continue
            lines.append(f"  {short_path(frame.file)}:{frame.line}: in {frame.name}")
            if source := linecache.getline(frame.file, frame.line).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)


def parse_dump(text: str) -> tuple[Frame, ...]:
    """The stack of the thread at fault in faulthandler's last dump, outermost frame first."""
    threads: list[list[Frame]] = []
    for block in re.split(r"^(?=Current thread|Thread 0x|Stack \()", text, flags=re.MULTILINE):
        frames = [
            Frame(file.encode().decode("unicode_escape", "replace"), int(line), name)
            for file, line, name in _DUMPED_FRAME.findall(block)
        ][::-1]
        if frames:
            threads.append(frames)
            ours = frames[0].file.startswith(_PACKAGE) and _rank_entry(frames) is None
            if block.startswith("Current") and own_frames(frames) and not ours:
                return tuple(frames)
    return tuple(threads[-1]) if threads else ()  # the main thread comes last


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 1" or "ranks 0-3, 6"."""
    ordered = sorted(ranks)
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def without_addresses(text: str) -> str:
    """Removes memory addresses from a text, so that equal messages of ranks compare equal."""
    return _ADDRESS.sub("", text)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
