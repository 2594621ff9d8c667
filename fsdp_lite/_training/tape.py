"""The record of one forward, from which its backward takes the order of its collectives.

Ranks run the same units, but their autograd graphs differ when they use different parameters.
So no node of the graph decides what is communicated. It only says how far backward has come, and
every rank then makes the collectives that the tape lists up to there.
"""

from __future__ import annotations

import bisect
import itertools
import weakref
from dataclasses import dataclass, field

import torch

from .._collectives import Pending
from . import engine
from .flat import Flat

live_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
_serials = itertools.count()


class Visit:
    """One call's use of one flat."""

    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self.buffer: torch.Tensor | None = None
        self.reduces = False  # no earlier visit on the tape adds to this flat's gradients
        self._pending: Pending | None = None
        self._versions = [parameter._version for parameter in flat.parameters]
        self.trains = any(parameter.requires_grad for parameter in flat.parameters)

    @property
    def fetched(self) -> bool:
        return self.buffer is not None or self._pending is not None

    def prefetch(self, *, compares: bool = False) -> None:
        if not self.fetched:
            self._pending = self.flat.start_gather(self.flat.compute_dtype, compares=compares)

    def fetch(self) -> torch.Tensor:
        self.prefetch()
        if self._pending is not None:
            pending, self._pending = self._pending, None
            self.buffer = self.flat.finish_gather(pending)
        assert self.buffer is not None
        return self.buffer

    def release(self) -> None:
        # Storage is never freed by force: a view that the model has kept stays valid.
        self.buffer = self._pending = None

    def require_unchanged(self, index: int) -> None:
        if self.flat.parameters[index]._version != self._versions[index]:
            raise RuntimeError(
                f"{self.flat.names[index]!r} has been modified by an inplace operation between "
                "a forward and its backward. Step the optimizer after the backward."
            )


class Region:
    """The visits inside one non-reentrant checkpoint.

    When a rank recomputes, and how far, depends on its own graph, so recomputing must not
    communicate. Backward holds all of a region's buffers for as long as it is in the region.
    """

    def __init__(self) -> None:
        self.visits: dict[Flat, list[Visit]] = {}

    def prefetch(self) -> None:
        for visits in self.visits.values():
            visits[-1].prefetch()

    def fetch(self) -> None:
        for *earlier, last in self.visits.values():
            buffer = last.fetch()
            for visit in earlier:
                if not visit.fetched:
                    visit.buffer = buffer

    def release(self) -> None:
        for visits in self.visits.values():
            for visit in visits:
                visit.release()


@dataclass(eq=False)
class Call:
    """One call of a unit. Both positions are None if backward has no need of it."""

    region: Region | None
    rounds_to: torch.dtype | None = None  # see precision.RoundAtWeights
    visits: list[Visit] = field(default_factory=list)
    entered: int | None = None  # position on the tape
    exited: int | None = None


@dataclass(frozen=True)
class Event:
    call: Call
    is_exit: bool
    next_node: int  # autograd nodes with lower numbers were made before this event


class Tape:
    """The graph keeps a tape alive. Nothing on it points back, so it goes when the graph does."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.events: list[Event] = []
        self.visits: dict[Flat, list[tuple[Call, Visit]]] = {}
        live_tapes.add(self)

    def enter(self, call: Call) -> None:
        call.entered = len(self.events)
        self.events.append(Event(call, False, engine.next_node_number()))

    def exit(self, call: Call) -> None:
        call.exited = len(self.events)
        self.events.append(Event(call, True, engine.next_node_number()))

    def add(self, call: Call, visit: Visit) -> None:
        assert call.entered is not None
        visits = self.visits.setdefault(visit.flat, [])
        if visit.trains:
            # A call that began earlier can still come to a flat later, by borrowing it.
            visit.reduces = all((c.entered or 0) > call.entered for c, v in visits if v.reduces)
            if visit.reduces:
                for _, other in visits:
                    other.reduces = False
        visits.append((call, visit))
        if call.region is not None:
            call.region.visits.setdefault(visit.flat, []).append(visit)

    def position_after(self, node: int) -> int:
        """Of the first event that came after this autograd node was made."""
        return bisect.bisect_right(self.events, node, key=lambda event: event.next_node)

    def visit_at(self, flat: Flat, position: int) -> tuple[Call, Visit] | None:
        """The visit that was under way just before this position."""
        for call, visit in self.visits.get(flat, ()):
            if call.exited is not None and (call.entered or 0) < position <= call.exited:
                return call, visit
        return None
