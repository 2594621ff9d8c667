"""The Python lines behind an operator. The device knows each distinct site by a number."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from dataclasses import dataclass
from types import CodeType

import torch

from .._core.environment import is_library
from .._core.stacks import is_harness, short_path
from . import native

_MOST_FRAMES = 48
_SHOWN_LIBRARY_LINES = 3
_TORCH = os.path.dirname(torch.__file__) + os.sep
_CALLING_MODULES = torch.nn.modules.module.__file__


@dataclass(frozen=True)
class Line:
    """One frame of a site."""

    code: CodeType  # kept alive, since the device knows it by its address
    number: int
    module: str

    @property
    def is_users(self) -> bool:
        file = self.code.co_filename
        return not (is_library(file) or is_harness(file) or file.startswith((_TORCH, "<")))

    def __str__(self) -> str:
        return f"{short_path(self.code.co_filename)}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.code.co_filename, self.number).strip()


_sites: list[tuple[Line, ...]] = [()]  # 0 is for a thread that runs no Python, as autograd's


@native.hook
def site() -> tuple[int, int]:
    """Numbers the site of the operator in progress. Returns that, and its count of frames."""
    lines: list[Line] = []
    for frame, number in traceback.walk_stack(sys._getframe(2)):
        lines.append(Line(frame.f_code, number or 0, str(frame.f_globals.get("__name__"))))
        if lines[-1].is_users or len(lines) == _MOST_FRAMES:
            depth = len(lines)
            break
    else:
        depth = len(lines) + 1  # the end of the stack counts as a frame
    _sites.append(tuple(lines))
    return len(_sites) - 1, depth


def lines_of(number: int) -> list[Line]:
    """A site's lines, innermost first and without our own. The last is the user's, if any is."""
    return [line for line in _sites[number] if not is_harness(line.code.co_filename)]


def describe(number: int) -> str:
    """The end of a sentence that says where a site is, with the library's own lines after it."""
    lines = lines_of(number)
    if not lines:
        return " during backward()"
    first = lines.pop() if lines[-1].is_users else lines.pop(0)
    text = f" at {first}\n    {first.source}"
    telling = [line for line in lines if line.code.co_filename != _CALLING_MODULES]
    for line in reversed(telling[:_SHOWN_LIBRARY_LINES]):
        text += f"\n      in {line.code.co_name} at {line}: {line.source}"
    return text
