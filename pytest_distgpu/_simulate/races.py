"""Judges the races that the device finds, and gives them to the check to report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from .._check import (
    c10d_private,
    call_log,
    in_flight,
    operands,
    operators,
    race_reports,
    regions,
    terms,
)
from .._check.call_text import Finding
from .._check.log_format import POINT_TO_POINT, Access, Race
from .._check.stream_order import HOST
from .._core import notices
from . import native, order, sites

_allowed: tuple[str, ...] = ("torch",)
_unraised: list[StreamRace] = []
# They are told of each race that is in no log, since a child has no test of its own to fail.
listeners: list[Callable[[Finding], None]] = []


class StreamRace(BaseException):
    """Two streams use the same memory, one of them to write, and nothing orders them.

    It is raised where there is no log of the check's to take the race. A GPU raises nothing
    here, so no `except Exception` of the tested code may hide it.
    """


class _DeviceAccess(NamedTuple):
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

    def for_a_report(self) -> Access:
        op = self.operation
        called = (line.code.co_name for line in sites.lines_of(self.site) if not line.is_telling)
        if op in POINT_TO_POINT and not any(name in operators.BLOCKING for name in called):
            op = f"i{op}"
        verb = "writes" if self.writes else "reads"
        return Access(op, verb, sites.for_a_report(self.site), stream=order.name(self.stream))


def configure(check: bool, allow_in: tuple[str, ...]) -> None:
    global _allowed
    native.set_checks_races(check)
    _allowed = ("torch", *allow_in)
    _unraised.clear()
    order.finish_all()


@native.hook
def race(first: _DeviceAccess, second: _DeviceAccess, tensor: torch.Tensor) -> None:
    """Called for two accesses whose spans overlap, and that nothing puts in order."""
    __tracebackhide__ = True
    earlier, later = _DeviceAccess(*first), _DeviceAccess(*second)
    if not regions.overlap(earlier.region, later.region):
        return
    found = _describe(earlier, later, tensor)
    if package := _allowed_package(earlier, later):
        notices.add(race_reports.allowed(found, package))
    elif not call_log.log_race(found):
        report = race_reports.race(None, found)
        for listener in listeners:
            listener(report)
        _unraised.append(StreamRace(f"{report.summary}\n\n{report.text}"))
        if later.stream != HOST:  # else this is in one of torch's observers, which cannot raise
            raise_unraised()


def setting_data(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    """The kernel of the operator that shows an assignment to `.data`, which may free a tensor."""
    __tracebackhide__ = True
    operator = operands.Operands(operands.SET_DATA)
    with torch._C.DisableTorchFunction():
        in_flight.replaces_storage(tensor, (tensor, other), operator.title)
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, other)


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


def saving(storage: Any) -> None:
    """A tagger for `torch.save`, which shows it each storage that it is about to read."""
    __tracebackhide__ = True
    if order.is_copying():
        untyped = getattr(storage, "_untyped_storage", storage)
        if untyped.device.type == "cpu":
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped)
            native.touch(whole, False, HOST, "save")
            raise_unraised()


def _allowed_package(earlier: _DeviceAccess, later: _DeviceAccess) -> str | None:
    """The allowed package whose own race this is, if there is one.

    The code that left the default stream has to order it: whoever made each side stream, made the
    call on NCCL's stream, or began the copy that the host races with. torch's code runs beneath
    everyone's, so a race is torch's own only if torch made both accesses too. A copy may be
    asynchronous because its caller said so, so the host's race must lie within one call as well.
    """
    if later.stream == HOST:
        makers = [earlier.site]
    else:
        makers = [
            each.site if order.is_nccls(each.stream) else order.makers.get(each.stream, 0)
            for each in (earlier, later)
            if order.id_and_gpu(each.stream)[0]
        ]
    packages = [_allowed_at(site) for site in makers]
    if not packages or None in packages:
        return None
    if named := [package for package in packages if package != "torch"]:
        return named[0]
    callers = [line for line in sites.lines_of(later.site) if line.is_users]
    if later.stream == HOST and callers not in ([], sites.lines_of(earlier.site)[-1:]):
        return None
    by_torch = all(
        _allowed_at(each.site) or not sites.lines_of(each.site) for each in (earlier, later)
    )
    return "torch" if by_torch else None


def _allowed_at(site: int) -> str | None:
    """The allowed package or module that holds a site's innermost line."""
    lines = [line for line in sites.lines_of(site) if line.module not in c10d_private.API]
    return terms.package_among(lines[0].module, _allowed) if lines else None


def _describe(earlier: _DeviceAccess, later: _DeviceAccess, tensor: torch.Tensor) -> Race:
    first, second = earlier.for_a_report(), later.for_a_report()
    if order.is_nccls(earlier.stream):
        return Race("wait", first, second, first.op, "gpu")
    kind: Literal["streams", "host", "freed"] = "host" if later.stream == HOST else "streams"
    notes = tuple(
        f"  {order.name(stream)} was made at {maker[0]}"
        for stream in (earlier.stream, later.stream)
        if (maker := sites.lines_of(order.makers.get(stream, 0)))
    )
    subject = f"{operators.dtype_name(tensor)} {list(tensor.shape)}"
    return Race("freed" if earlier.freed else kind, first, second, subject, "gpu", notes)
