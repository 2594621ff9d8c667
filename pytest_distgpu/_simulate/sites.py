"""The Python lines behind an operator. The device knows each distinct site by a number."""

from __future__ import annotations

import os
import sys
import traceback
from dataclasses import dataclass
from types import CodeType

import torch

from .._check import c10d_private, log_format
from .._core.environment import is_library
from .._core.stacks import is_harness, short_path
from . import native

_MOST_FRAMES = 48
_TORCH = os.path.dirname(torch.__file__) + os.sep
_CALLING_MODULES = torch.nn.modules.module.__file__


@dataclass(frozen=True)
class SiteLine:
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
    def is_telling(self) -> bool:
        """Whether it does more than pass a call on to a module or a backend."""
        return self.code.co_filename != _CALLING_MODULES and self.module not in c10d_private.API


_sites: list[tuple[SiteLine, ...]] = [()]  # 0 is for a thread that runs no Python, as autograd's


@native.hook
def site() -> tuple[int, int]:
    """Numbers the site of the operator in progress. Returns that, and its count of frames."""
    lines: list[SiteLine] = []
    for frame, number in traceback.walk_stack(sys._getframe(2)):
        lines.append(SiteLine(frame.f_code, number or 0, str(frame.f_globals.get("__name__"))))
        if lines[-1].is_users or len(lines) == _MOST_FRAMES:
            depth = len(lines)
            break
    else:
        depth = len(lines) + 1  # the end of the stack counts as a frame
    _sites.append(tuple(lines))
    return len(_sites) - 1, depth


def lines_of(number: int) -> list[SiteLine]:
    """A site's lines, innermost first and without our own. The last is the user's, if any is."""
    return [line for line in _sites[number] if not is_harness(line.code.co_filename)]


def for_a_report(number: int) -> tuple[log_format.Line, ...]:
    """The user's line and those of the libraries beneath it, or else the innermost alone."""
    lines = [line for line in lines_of(number) if line.is_telling]
    shown = reversed(lines) if lines and lines[-1].is_users else lines[:1]
    return tuple(
        log_format.Line(line.code.co_filename, line.number, line.code.co_name) for line in shown
    )
