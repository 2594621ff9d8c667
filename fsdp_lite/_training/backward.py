"""Plays tapes in reverse, as the autograd engine advances, and ties weights into its graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import engine
from .flat import Flat
from .fsdp_tensor import attributes
from .gradients import Grads, Reducer
from .guards import guard_parameters
from .precision import resume_rounding
from .tape import Call, Region, Tape, Visit, live_tapes


@dataclass
class _Cursor:
    position: int  # events from here on are done
    task: int
    region: Region | None = None  # of the last event done


class Backward:
    """One `backward()`, with those that reentrant checkpoints start inside it."""

    def __init__(self) -> None:
        self.reducer = Reducer()
        self._task = engine.task()
        self._cursors: dict[Tape, _Cursor] = {}
        self._recomputing: dict[Visit, list[torch.Tensor]] = {}

    def reach(self, tape: Tape, position: int) -> None:
        """Does all that the tape lists from its end down to `position`."""
        cursor = self._cursors.get(tape)
        if cursor is None:
            cursor = self._cursors[tape] = _Cursor(len(tape.events), engine.task())
            if cursor.task != self._task:
                engine.after_task(functools.partial(self._play, tape, 0))
        if position < cursor.position:
            for other, behind in self._cursors.items():
                if behind.position and other.serial > tape.serial and behind.task == cursor.task:
                    self._play(other, 0)
            self._play(tape, position)

    def catch_up(self) -> None:
        """Reaches the running node, for a checkpoint that is about to recompute."""
        node = engine.running_node_number()
        if node is not None:
            for tape in self._latest_first():
                if self._cursors[tape].task == engine.task():
                    self._play(tape, tape.position_after(node))

    def fetched(self, flat: Flat) -> torch.Tensor | None:
        """A buffer for a recomputation, if a tape has it, now or at its next event."""
        tapes = self._latest_first()
        for tape in tapes:
            for _, visit in tape.visits.get(flat, ()):
                if visit.fetched:
                    return visit.fetch()
        # The running node may lie in a checkpoint, but after the last unit there.
        for tape in tapes:
            cursor = self._cursors[tape]
            if cursor.position and cursor.task == engine.task():
                event = tape.events[cursor.position - 1]
                if event.is_exit and (region := event.call.region) and flat in region.visits:
                    self._play(tape, cursor.position - 1)
                    return region.visits[flat][-1].fetch()
                break
        return None

    def weights_to_recompute(self, flat: Flat) -> list[torch.Tensor] | None:
        """For a checkpoint inside a unit, which runs the unit's code without calling it."""
        self.catch_up()
        node = engine.running_node_number()
        places = [(tape, self._cursors[tape].position) for tape in self._latest_first()]
        if node is not None:
            places += [(t, t.position_after(node)) for t in live_tapes if t not in self._cursors]
        for tape, position in places:
            if found := tape.visit_at(flat, position):
                call, visit = found
                self.reach(tape, position)
                resume_rounding(call.rounds_to)
                if visit not in self._recomputing:
                    self._recomputing[visit] = attach(Origin(tape, call, visit, closes=False))
                return self._recomputing[visit]
        return None

    def finish(self) -> None:
        for tape in self._latest_first():
            self._play(tape, 0)
            for event in tape.events:
                if event.is_exit:
                    for visit in event.call.visits:
                        visit.release()  # fetched out of turn
        self.reducer.finish()

    def _latest_first(self) -> list[Tape]:
        return sorted(self._cursors, key=lambda tape: -tape.serial)

    def _play(self, tape: Tape, position: int) -> None:
        cursor = self._cursors[tape]
        with torch.no_grad():
            while cursor.position > position:
                cursor.position -= 1
                event = tape.events[cursor.position]
                before, cursor.region = cursor.region, event.call.region
                if before is not None and before is not cursor.region:
                    before.release()
                if event.is_exit:
                    if cursor.region is None or cursor.region is not before:
                        self._open(tape, event.call, cursor.position)
                elif event.call.exited is not None:  # else we are inside its forward
                    self._close(event.call)

    def _open(self, tape: Tape, call: Call, position: int) -> None:
        needed: Sequence[Visit | Region] = call.visits if call.region is None else [call.region]
        for part in needed:
            part.prefetch()
        for earlier in range(position - 1, -1, -1):
            event = tape.events[earlier]
            if event.is_exit and event.call.visits and event.call.region not in needed:
                for visit in event.call.visits:
                    visit.prefetch()
                break
        for part in needed:
            part.fetch()

    def _close(self, call: Call) -> None:
        for visit in call.visits:
            if call.region is None:
                visit.release()
            self._recomputing.pop(visit, None)
            if visit.reduces:
                self.reducer.reduce(visit.flat)


running: engine.PerBackward[Backward] = engine.PerBackward()


def current() -> Backward:
    return running.get() or running.begin(Backward(), Backward.finish)


@dataclass(frozen=True)
class Origin:
    """Where a set of weights comes from."""

    tape: Tape
    call: Call
    visit: Visit
    closes: bool  # the call made no node before these weights', so its backward ends with them

    def reach(self) -> None:
        if self.call.exited is not None and engine.in_backward():
            current().reach(self.tape, self.call.exited)


def attach(origin: Origin) -> list[torch.Tensor]:
    """The visit's weights, whose gradients will go to the reducer."""
    if engine.in_transform():
        raise RuntimeError(
            "cannot call an FSDP unit inside a torch.func transform such as vmap. For derivatives "
            "by the input, use torch.autograd.grad()."
        )
    parameters = origin.visit.flat.parameters
    # A call under no_grad may turn gradients on further in.
    with torch.enable_grad():
        guard_parameters(origin.visit.flat)
        weights = list(_Weights.apply(origin, *parameters))  # type: ignore[no-untyped-call]
    for weight, parameter in zip(weights, parameters, strict=True):
        # `_is_param` is how a plain tensor passes isinstance(..., nn.Parameter).
        vars(weight).update(attributes(parameter), _is_param=True)
    return weights


class _Weights(torch.autograd.Function):
    """Parameters in, weights out. Its node holds no data, and gets all of a visit's gradients."""

    @staticmethod
    def forward(ctx: Any, origin: Origin, *shards: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.origin = origin
        ctx.set_materialize_grads(False)
        buffer = origin.visit.fetch()
        # `.data`: autograd must not take them for views, which share a version counter.
        weights = tuple(place.within(buffer).data for place in origin.visit.flat.places)
        frozen = [w for w, shard in zip(weights, shards, strict=True) if not shard.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return weights

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[None, ...]:
        origin: Origin = ctx.origin
        wanted = _wanted(ctx)
        grads: Grads = [None] * len(arrived)
        for index, grad in enumerate(arrived):
            if grad is not None and wanted[index]:
                origin.visit.require_unchanged(index)
                grads[index] = grad.detach().to_dense()
        origin.reach()
        backward = current()
        backward.reducer.add(origin.visit.flat, grads)
        if torch.is_grad_enabled():
            backward.reducer.creates_graph = True
        if origin.closes and origin.call.entered is not None and origin.call.exited is not None:
            backward.reach(origin.tape, origin.call.entered)
        return (None,) * (1 + len(arrived))


def _wanted(ctx: Any) -> list[bool]:
    """Which shards this backward is to give a gradient; `inputs=` can leave some out."""
    if engine.is_plain_backward():
        return [shard.requires_grad for shard in ctx.origin.visit.flat.parameters]
    try:
        return [node is not None and engine.will_run(node) for node, _ in ctx.next_functions]
    except RuntimeError:
        raise RuntimeError(
            "torch.autograd.grad() cannot return the gradients of FSDP's parameters. Call "
            "backward(), and read each parameter's `.grad`."
        ) from None
