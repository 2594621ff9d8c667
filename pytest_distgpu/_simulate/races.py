"""Judges and words the races that the device finds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._check import regions
from .._check.stream_order import HOST
from .._core import notices
from . import native, order, sites

_allowed: tuple[str, ...] = ("torch",)
_unraised: list[StreamRace] = []


class StreamRace(BaseException):
    """Two streams use the same memory, one of them to write, and nothing orders them.

    A GPU raises nothing here, so no `except Exception` of the tested code may hide it.
    """


class _Access(NamedTuple):
    """`Access` in csrc/accesses.h."""

    stream: int
    site: int
    operation: str
    writes: bool
    freed: bool
    start: int
    end: int
    gaps: list[int]

    @property
    def region(self) -> regions.Region:
        if not self.gaps:
            return regions.Region(self.start, self.end - self.start)
        itemsize, *layout = self.gaps
        half = len(layout) // 2
        return regions.region(0, layout[:half], layout[half:], itemsize)._replace(start=self.start)

    @property
    def verb(self) -> str:
        return "writes" if self.writes else "reads"

    def describe(self) -> str:
        place = sites.describe(self.site)
        return f"  {order.name(self.stream)} {self.verb} it in {self.operation}{place}"


def configure(check: bool, allow_in: tuple[str, ...]) -> None:
    global _allowed
    native.set_checks_races(check)
    _allowed = ("torch", *allow_in)
    _unraised.clear()
    order.finish_all()


@native.hook
def race(first: _Access, second: _Access, tensor: torch.Tensor) -> None:
    """Called for two accesses whose spans overlap, and that nothing puts in order."""
    __tracebackhide__ = True
    earlier, later = _Access(*first), _Access(*second)
    if not regions.overlap(earlier.region, later.region):
        return
    if package := _allowed_package(earlier, later):
        places = " and ".join(_briefly(access) for access in (earlier, later))
        notices.add(f"a stream race in {package} failed no test: {places}")
    elif later.stream == HOST:
        _unraised.append(StreamRace(_report(earlier, later, tensor)))  # torch's observers cannot
    else:
        raise StreamRace(_report(earlier, later, tensor))


def raise_unraised(_stream: int | None = None) -> None:
    """Raises a race of the host's. As with a kernel's error, the next wait does that."""
    __tracebackhide__ = True
    if _unraised:
        first = _unraised[0]
        _unraised.clear()
        raise first


def reading(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For the methods of a tensor that read the host's memory with no operator."""

    @functools.wraps(plain)
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if order.is_copying() and type(tensor) is torch.Tensor and tensor.is_pinned():
            native.touch(tensor, False, HOST, plain.__name__)
            raise_unraised()
        return plain(tensor, *args, **kwargs)

    return read


def _allowed_package(earlier: _Access, later: _Access) -> str | None:
    """The allowed package whose own race this is, if there is one.

    The code that left the default stream has to order it: whoever made each side stream, or began
    the copy that the host races with. torch's code runs beneath everyone's, so a race is torch's
    own only if torch made both accesses too.
    """
    if later.stream == HOST:
        makers = [earlier.site]
    else:
        on_side = [each.stream for each in (earlier, later) if order.id_and_gpu(each.stream)[0]]
        makers = [order.makers.get(stream, 0) for stream in on_side]
    packages = [_allowed_at(site) for site in makers]
    if not packages or None in packages:
        return None
    if named := [package for package in packages if package != "torch"]:
        return named[0]
    by_torch = all(
        _allowed_at(each.site) or not sites.lines_of(each.site) for each in (earlier, later)
    )
    return "torch" if by_torch else None


def _allowed_at(site: int) -> str | None:
    """The allowed package or module that holds a site's innermost line."""
    for line in sites.lines_of(site)[:1]:
        return next((name for name in _allowed if f"{line.module}.".startswith(f"{name}.")), None)
    return None


def _briefly(access: _Access) -> str:
    lines = sites.lines_of(access.site)
    return f"{access.operation} at {lines[0]}" if lines else f"{access.operation} in backward()"


def _report(earlier: _Access, later: _Access, tensor: torch.Tensor) -> str:
    kind = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    doing = "writing" if earlier.writes else "reading"
    other = order.name(earlier.stream)
    if earlier.freed:
        problem = f"a new tensor ({kind}), which can get freed memory that {other} may still be"
        fix = (
            "Call record_stream() on the freed tensor with the stream that uses it, or make the "
            "stream that allocated it wait for that one before it is freed."
        )
    elif later.stream == HOST:
        problem = f"a tensor ({kind}) that {other} may still be"
        fix = "Call synchronize() on that stream, or on an event recorded after the copy, first."
    else:
        problem = f"a tensor ({kind}) that {other} may still be"
        fix = "Make the second stream wait for the first, with wait(), wait_stream() or an event."
    lines = [f"stream race: {order.name(later.stream)} {later.verb} {problem} {doing}"]
    lines += [earlier.describe(), later.describe()]
    for stream in earlier.stream, later.stream:
        if maker := sites.lines_of(order.makers.get(stream, 0)):
            lines.append(f"  {order.name(stream)} was made at {maker[0]}")
    way_out = (
        "For a race in a library that you cannot fix, name its package in the ini option "
        "distgpu_allow_races_in. strict=False turns this check off for a test."
    )
    return "\n".join([*lines, fix, way_out])
