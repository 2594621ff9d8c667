"""Runs a unit with its weights gathered, and records the tape."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import backward, engine, order, precision
from .flat import Flat
from .saving import Saver
from .structures import on_backward
from .tape import Call, Region, Tape, Visit


@dataclass(eq=False)
class Unit:
    flats: Sequence[Flat] = ()  # with those of parameters that it shares with other units
    # What its last forward as the outermost unit called, which the next will probably repeat.
    order: list[Sequence[Flat]] = field(default_factory=list)
    nested: bool = False  # its last call, recomputations aside, was inside another unit's


@dataclass
class _Frame:
    call: Call
    keeps: bool  # its buffers stay until backward
    saver: Saver = field(default_factory=Saver)


class _Forward:
    """The call of an outermost unit, and all calls inside it."""

    def __init__(self, expected: list[Sequence[Flat]]) -> None:
        self.tape = Tape()
        self.order: list[Sequence[Flat]] = []
        self.weights: dict[Flat, list[torch.Tensor]] = {}
        self._expected = expected
        self._frames: list[_Frame] = []
        self._prefetched: dict[Flat, Visit] = {}
        self._regions: dict[object, Region] = defaultdict(Region)
        self._recomputes = engine.in_backward()
        self._compared: set[object] = set()  # shard groups

    def call(self, unit: Unit, function: Callable[[], Any]) -> Any:
        checkpoint = engine.outermost_checkpoint()
        call = Call(None if checkpoint is None else self._regions[checkpoint])
        call.rounds_to = precision.active_dtype()
        if not self._recomputes:
            unit.nested = bool(self._frames)
        # Backward starts with the outermost unit, and follows a recomputation at once.
        frame = _Frame(call, keeps=not self._frames or self._recomputes)
        if torch.is_grad_enabled() or call.region is not None:
            self.tape.enter(call)
        self._frames.append(frame)
        try:
            visits = [self._visit(flat) for flat in unit.flats if self._is_sharded_now(flat)]
            self._prefetch_after(unit)
            for number, visit in enumerate(visits):
                self._attach(visit, closes=number == 0)
            frees = call.entered is not None and not frame.keeps
            hooked = frees and any(flat.reshards for flat in unit.flats)
            with frame.saver.hooks() if hooked else contextlib.nullcontext():
                return function()
        finally:
            self._frames.pop()
            for visit in call.visits:
                if weights := self.weights.pop(visit.flat, None):
                    visit.flat.keep_changes(visit.fetch(), weights)
                if call.entered is None or (visit.flat.reshards and not frame.keeps):
                    visit.release()
            if call.entered is not None:
                self.tape.exit(call)

    def borrow(self, flat: Flat) -> list[torch.Tensor]:
        """Gathers another unit's flat for the rest of the running call, whose code reads it."""
        self._attach(self._visit(flat), closes=False)
        return self.weights[flat]

    @property
    def rounds_to(self) -> torch.dtype | None:
        return self._frames[-1].call.rounds_to

    def drop_prefetched(self) -> None:
        while self._prefetched:
            self._prefetched.popitem()[1].fetch()

    def _is_sharded_now(self, flat: Flat) -> bool:
        return flat not in self.weights and flat.summoned is None

    def _visit(self, flat: Flat) -> Visit:
        visit = self._prefetched.pop(flat, None) or Visit(flat)
        if self._recomputes:
            visit.buffer = backward.current().fetched(flat)
        self._start_gather(visit)
        return visit

    def _start_gather(self, visit: Visit) -> None:
        """The first gather in a shard group checks the writes before it: see `scalars`."""
        group = visit.flat.groups.shard
        visit.prefetch(compares=not self._recomputes and group not in self._compared)
        self._compared.add(group)

    def _attach(self, visit: Visit, closes: bool) -> None:
        frame = self._frames[-1]
        frame.call.visits.append(visit)
        if frame.call.entered is not None:
            self.tape.add(frame.call, visit)
        origin = backward.Origin(self.tape, frame.call, visit, closes)
        self.weights[visit.flat] = backward.attach(origin)
        frame.saver.watch(origin)

    def _prefetch_after(self, unit: Unit) -> None:
        position = len(self.order)
        self.order.append(unit.flats)
        expected = self._expected[position : position + 2]
        if len(expected) == 2 and expected[0] is unit.flats and not self._recomputes:
            self.drop_prefetched()
            for flat in expected[1]:
                if self._is_sharded_now(flat) and flat not in unit.flats:
                    self._prefetched[flat] = Visit(flat)
                    self._start_gather(self._prefetched[flat])


class _Thread(threading.local):
    forward: _Forward | None = None


_thread = _Thread()
_running: list[_Forward] = []  # in any thread


def in_forward() -> bool:
    return _thread.forward is not None


def run(unit: Unit, function: Callable[[], Any], *, training: bool = False) -> Any:
    if _thread.forward is not None:
        return _thread.forward.call(unit, function)
    if engine.in_backward():
        backward.current().catch_up()
    else:
        backward.running.clear()
        order.set_stepping(False)  # no hook runs after a step that raised
    first_node = engine.next_node_number()
    forward = _thread.forward = _Forward(unit.order)
    _running.append(forward)
    try:
        output = forward.call(unit, function)
    finally:
        _running.remove(forward)
        _thread.forward = None
    forward.drop_prefetched()
    unit.order = forward.order
    tape = forward.tape
    if not (torch.is_grad_enabled() and tape.visits):
        return output
    trains = training and any(v.reduces for visits in tape.visits.values() for _, v in visits)
    if unit.nested and engine.outermost_checkpoint() is not None:
        trains = False  # a recomputation must not require a gradient where the forward did not
    end = len(tape.events) - 1
    return on_backward(output, lambda: backward.current().reach(tape, end), first_node, trains)


def weights_of(flat: Flat) -> Sequence[torch.Tensor] | None:
    """What the model's code is to see now. None means the parameters themselves."""
    if flat.summoned is not None:
        return flat.summoned
    if (forward := _thread.forward) is not None:
        return forward.weights.get(flat) or forward.borrow(flat)
    if engine.running_node_number() is None:
        return None
    # A backward inside forward, which on a GPU runs in another thread than that forward.
    for forward in _running[::-1]:
        if weights := forward.weights.get(flat):
            precision.resume_rounding(forward.rounds_to)
            return weights
    return backward.current().weights_to_recompute(flat)
