"""Checks one step's losses and gradients. Every collective is reached by all ranks or by none.

The whole batch and its slices round differently, at times by more than a useful tolerance. So a
difference gets a second look, against the reference run on the very slices that the ranks saw.
That tells apart rounding, a model that cannot be sliced, and a fault in the wrapper.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch.distributed as dist

from . import batches, exchange, report
from .compare import Difference, dense, largest, scalar_difference
from .judge import Judge
from .reference import Reference, Sliced, backward
from .wrappers import Wrapped

__tracebackhide__ = True

# How far slicing a batch may move the loss, and the gradient of the whole model, and still count
# as rounding. One ReLU input that rounds to the other side of zero moves a gradient this much.
_LOSS_ROUNDING = 2e-4
_GRADIENT_ROUNDING = 1e-2
# A number that is zero but for rounding is allowed this share of its neighbours' tolerance.
_ZERO_SHARE = 1 / 16


class BackwardCheck:
    """Runs one step's batches through both models."""

    def __init__(self, judge: Judge, reference: Reference, wrapped: Wrapped, group: list[Any]):
        self._judge, self._reference, self._group = judge, reference, group
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        whole = reference.run(group)
        judge.dtypes.update(loss.dtype for loss in whole)
        self._whole_losses = [float(loss) for loss in whole]
        self._whole = reference.gradients()
        if judge.step == 1 and all(gradient is None for gradient in self._whole.values()):
            raise ValueError(
                "loss_fn gave no parameter a gradient, so there is nothing to compare. It must "
                "call the model that it is given: lambda model, batch: model(batch).mean()"
            )

        own = []
        for count, batch in enumerate(group, 1):
            part = batches.cut(batch, self._rank, self._world_size)
            with wrapped.no_sync() if count < len(group) else contextlib.nullcontext():
                own.append(float(backward(reference.loss_fn, wrapped.module, part)))
        self._losses = [list(by_rank) for by_rank in zip(*exchange.gather(own), strict=True)]
        self.gradients = wrapped.gradients()

        self._loss_floor = judge.atol
        if judge.given_atol is None:
            # A loss that cancels to zero has no scale but its sensitivity to the weights' rounding.
            sensitivity = sum(
                float((dense(p.grad) * dense(p)).norm(1).nan_to_num())
                for p in reference.parameters.values()
                if p.grad is not None
            )
            self._loss_floor = judge.rtol * _ZERO_SHARE * min(sensitivity, 1.0)

    def verify(self) -> None:
        judge, whole = self._judge, self._whole
        found = self._compare_losses(self._losses, self._whole_losses, judge.rtol)
        found += judge.compare("gradient of", self.gradients, whole, judge.relative_to(whole))
        finite = all(map(math.isfinite, self._whole_losses)) and all(
            dense(gradient).isfinite().all() for gradient in whole.values() if gradient is not None
        )
        if exchange.on_any_rank(bool(found) or not finite):
            infinite = found or [Difference("the loss or a gradient", "both are infinite")]
            judge.settle([] if finite else infinite, report.NOT_FINITE)
            self._second_look(found)

    def _second_look(self, found: list[Difference]) -> None:
        judge, reference = self._judge, self._reference
        noise = report.randomness(reference.model) if reference.drew_random_numbers else None
        sliced = reference.rerun(self._group, self._world_size)
        means = [sum(by_rank) / self._world_size for by_rank in sliced.losses]
        by_loss = exchange.on_any_rank(bool(self._compare_losses(self._losses, means, judge.rtol)))
        astray = self._compare_own_losses(sliced) if by_loss else self._compare_sliced(sliced)

        if exchange.on_any_rank(self._slices_matter(sliced)):
            blameless = not (exchange.on_any_rank(bool(astray)) or by_loss)
            cause = noise or report.batch_statistics(reference.model)
            judge.settle(found, cause or (report.NOT_A_MEAN if blameless else None))

        notes = [noise]
        if by_loss and judge.step == 1:
            buffers = [name for name in reference.started_apart if name not in self._whole]
            if buffers:
                notes.append(report.started_apart(buffers))
            elif judge.given_rtol is None and not self._compare_losses(self._losses, means, 0.02):
                notes.append(report.LOWER_PRECISION)
        if by_loss or judge.given_atol is None:
            judge.settle(astray, *notes)
        if by_loss or judge.given_atol is not None:
            judge.settle(found, *notes)

    def _compare_losses(
        self, losses: list[list[float]], wanted: list[float], rtol: float
    ) -> list[Difference]:
        found = []
        for index, (by_rank, expected) in enumerate(zip(losses, wanted, strict=True)):
            mean = sum(by_rank) / len(by_rank)
            if detail := scalar_difference(mean, expected, self._loss_floor + rtol * abs(expected)):
                each = ", ".join(f"{loss:.8g}" for loss in by_rank)
                detail += f"\nthe wrapped loss is the mean of the ranks' losses: {each}"
                found.append(Difference(self._loss_name(index), detail))
        return found

    def _compare_own_losses(self, sliced: Sliced) -> list[Difference]:
        found = []
        for index, (got, wanted) in enumerate(zip(self._losses, sliced.losses, strict=True)):
            allowed = self._loss_floor + self._judge.rtol * abs(wanted[self._rank])
            if detail := scalar_difference(got[self._rank], wanted[self._rank], allowed):
                detail += "\nboth are for this rank's slice of the batch"
                found.append(Difference(self._loss_name(index), detail))
        return found

    def _loss_name(self, index: int) -> str:
        if len(self._group) == 1:
            return "the loss"
        return f"the loss of batches[{(self._judge.step - 1) * len(self._group) + index}]"

    def _compare_sliced(self, sliced: Sliced) -> list[Difference]:
        judge = self._judge
        expected = {
            n: g if g is None else sliced.gradients.get(n, g) for n, g in self._whole.items()
        }
        allowed = {
            name: judge.atol + judge.rtol * max(largest(gradient), sliced.sizes.get(name, 0.0))
            for name, gradient in expected.items()
        }
        found = judge.compare("gradient of", self.gradients, expected, allowed)
        if not exchange.on_any_rank(bool(found)):
            return []
        # A gradient that is zero in theory, as for attention's key bias, is all rounding. Unlike
        # one that is merely small, it changes when the same sums are rounded another way.
        rescaled = self._reference.rerun(self._group, 1, scale=0.7)
        floor = judge.rtol * _ZERO_SHARE * max(sliced.sizes.values(), default=0.0)
        for name, gradient in self._whole.items():
            if gradient is not None:
                whole = dense(gradient)
                noise = max(largest(whole - r.gradients.get(name, 0.0)) for r in (sliced, rescaled))
                if noise >= judge.rtol * largest(whole) / 4:
                    allowed[name] += floor
        return judge.compare("gradient of", self.gradients, expected, allowed)

    def _slices_matter(self, sliced: Sliced) -> bool:
        """In one process, slicing the batch changes the result by more than rounding can."""
        rtol = self._judge.rtol
        if self._compare_losses(sliced.losses, self._whole_losses, max(_LOSS_ROUNDING, rtol)):
            return True
        distance, size = 0.0, 0.0
        for name, gradient in self._whole.items():
            if gradient is not None:
                whole = dense(gradient)
                gap = float((whole - sliced.gradients.get(name, 0.0)).norm())
                distance = math.hypot(distance, gap)
                size = math.hypot(size, max(float(whole.norm()), sliced.sizes.get(name, 0.0)))
        return not distance <= max(_GRADIENT_ROUNDING, 2 * rtol) * size
