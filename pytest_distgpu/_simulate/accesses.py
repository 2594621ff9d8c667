"""Gives each read and write to its stream, and fails the one that races with an earlier one."""

from __future__ import annotations

import linecache
import sys
from typing import Any, NamedTuple

import torch

from .._check import call_sites, races, regions
from .._core.stacks import short_path
from .memory import Memory
from .streams import order

_WHOLE = "whole"


class StreamRace(BaseException):
    """Two streams use the same memory, one of them to write, and nothing orders them.

    A GPU raises nothing here, so no `except Exception` of the tested code may hide it.
    """


class Site:
    """One call of an operator, and the user's line that led to it."""

    __slots__ = ("file", "line", "operator")

    def __init__(self, operator: str) -> None:
        self.operator, self.file, self.line = operator, "", 0

    def located(self) -> Site:
        """Finds the line. That is slow, and most accesses need none."""
        if not self.file and (frame := call_sites.find(sys._getframe(3))[0]):
            self.file, self.line = frame.f_code.co_filename, frame.f_lineno
        return self


class _Access(NamedTuple):
    stream: str
    writes: bool
    site: Site


def record(stream: Any, tensor: torch.Tensor, memory: Memory, writes: bool, site: Site) -> None:
    """Gives `stream` an access. One that adds nothing to those of its epoch is passed over."""
    __tracebackhide__ = True
    now = stream, order.epoch
    if memory.recent != now:
        memory.recent, memory.seen = now, {}
    elif _WHOLE in memory.seen:
        return
    if not memory.firm or tensor.layout != torch.strided or tensor.is_nested:
        return
    part: Any = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size()
    if memory.seen.get(part, -1) >= writes and stream != races.HOST:
        return
    memory.seen[part] = writes
    access = _Access(stream, writes, site.located())
    if earlier := order.access(stream, memory, regions.region(*part), writes, access):
        raise StreamRace(_report(earlier, access, tensor))


def record_new(stream: Any, memory: Memory, site: Site) -> None:
    """Gives `stream` the write of an operator's result, which can race with nothing earlier."""
    memory.recent, memory.seen = (stream, order.epoch), {_WHOLE: True}
    order.access(stream, memory, regions.WHOLE, True, _Access(stream, True, site.located()))


def _report(earlier: _Access, later: _Access, tensor: torch.Tensor) -> str:
    on_host = later.stream == races.HOST
    who = "the host" if on_host else later.stream
    fix = (
        "Call synchronize() on that stream, or on an event recorded after the copy, first."
        if on_host
        else "Make the second stream wait for the first, with wait_stream() or an event."
    )
    kind = str(tensor.dtype).removeprefix("torch.")
    return "\n".join(
        [
            f"stream race: {who} {_verb(later)} a tensor ({kind} {list(tensor.shape)}) that "
            f"{earlier.stream} may still be {'writing' if earlier.writes else 'reading'}",
            _line(earlier, earlier.stream),
            _line(later, who),
            fix,
        ]
    )


def _verb(access: _Access) -> str:
    return "writes" if access.writes else "reads"


def _line(access: _Access, who: str) -> str:
    operator, file, line = access.site.operator, access.site.file, access.site.line
    text = f"  {who} {_verb(access)} it in {operator}"
    if not file:
        return text
    return f"{text} at {short_path(file)}:{line}\n    {linecache.getline(file, line).strip()}"
