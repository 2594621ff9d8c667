"""Checks one step's losses and gradients. Every collective is reached by all ranks or by none.

The whole batch and its slices round differently, at times by more than a useful tolerance. So a
difference gets a second look, against the reference run on the very slices that the ranks saw.
That tells apart rounding, a model that cannot be sliced, and a fault in the wrapper.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from . import exchange, report
from .comparator import Comparator
from .compare import Difference, dense, largest, scalar_difference
from .parallel_run import ParallelRun
from .reference import Reference, SlicedStep

__tracebackhide__ = True

# How far slicing a batch may move the loss, and the gradient of the whole model, and still count
# as rounding. One ReLU input that rounds to the other side of zero moves a gradient this much.
_LOSS_ROUNDING = 2e-4
_GRADIENT_ROUNDING = 1e-2
# A number that is zero but for rounding is allowed this share of its neighbours' tolerance.
_ZERO_SHARE = 1 / 16


class BackwardCheck:
    """Runs one step's batches through both models."""

    def __init__(
        self, comparator: Comparator, reference: Reference, run: ParallelRun, group: list[Any]
    ):
        self._comparator, self._reference = comparator, reference
        self._run, self._group = run, group
        whole = reference.run(group)
        comparator.dtypes.update(loss.dtype for loss in whole)
        self._whole_losses = [float(loss) for loss in whole]
        self._whole = reference.gradients()
        if comparator.step == 1 and all(gradient is None for gradient in self._whole.values()):
            raise ValueError(
                "loss_fn gave no parameter a gradient, so there is nothing to compare. It must "
                "call the model that it is given: lambda model, batch: model(batch).mean()"
            )

        self._by_rank = run.losses(group, comparator.step)
        self._losses = [run.split.mean_by_slice(by_rank) for by_rank in self._by_rank]
        self.gradients = run.layout.shards(run.wrapped.gradients())

        self._loss_floor = comparator.atol
        if comparator.given_atol is None:
            # A loss that cancels to zero has no scale but its sensitivity to the weights' rounding.
            sensitivity = sum(
                float((dense(p.grad) * dense(p)).norm(1).nan_to_num())
                for p in reference.parameters.values()
                if p.grad is not None
            )
            self._loss_floor = comparator.rtol * _ZERO_SHARE * min(sensitivity, 1.0)

    def verify(self) -> None:
        """Raises a ParityError on every rank, unless the losses and gradients agree."""
        comparator, whole = self._comparator, self._whole
        found = self._compare_losses(self._losses, self._whole_losses, comparator.rtol)
        found += comparator.compare(
            "gradient of", self.gradients, whole, comparator.relative_to(whole)
        )
        finite = all(map(math.isfinite, self._whole_losses)) and all(
            dense(gradient).isfinite().all() for gradient in whole.values() if gradient is not None
        )
        if exchange.on_any_rank(bool(found) or not finite):
            infinite = found or [Difference("the loss or a gradient", "both are infinite")]
            comparator.raise_if_any([] if finite else infinite, report.NOT_FINITE)
            self._second_look(found)

    def _second_look(self, found: list[Difference]) -> None:
        """Raises, unless rounding explains what was found. Compares with the sliced reference."""
        comparator, reference, run = self._comparator, self._reference, self._run
        noise = report.randomness(reference.model) if reference.drew_random_numbers else None
        sliced = reference.rerun(self._group, run.split.slices)
        means = [sum(by_slice) / len(by_slice) for by_slice in sliced.losses]
        by_loss = exchange.on_any_rank(
            bool(self._compare_losses(self._losses, means, comparator.rtol))
        )
        remaining = self._compare_own_losses(sliced) if by_loss else self._compare_sliced(sliced)

        if exchange.on_any_rank(self._slices_matter(sliced)):
            follows_slices = not (exchange.on_any_rank(bool(remaining)) or by_loss)
            cause = noise or report.batch_statistics(reference.model)
            if not follows_slices and self._agrees_with_whole_but_for_rounding():
                return
            self._raise_if_any(found, cause or self._explain_slicing(sliced, follows_slices))

        if by_loss:
            notes = self._explain_loss(sliced, means)
            self._raise_if_any(remaining, noise, *notes)
            self._raise_if_any(found, noise, *notes)
        else:
            wrong = remaining if comparator.given_atol is None else found
            self._raise_if_any(wrong, noise, *self._explain_gradients(wrong))

    def _agrees_with_whole_but_for_rounding(self) -> bool:
        """For a parallel run that makes up for slicing, as by a count of all tokens. Collective."""
        comparator, reference = self._comparator, self._reference
        wrong_loss = self._compare_losses(self._losses, self._whole_losses, comparator.rtol)
        is_hopeless = bool(wrong_loss) or reference.drew_random_numbers
        if exchange.on_any_rank(is_hopeless) or comparator.given_atol is not None:
            return False
        remaining = self._compare_sliced(reference.rerun(self._group, 1, scale=0.9))
        return not exchange.on_any_rank(bool(remaining))

    def _explain_slicing(self, sliced: SlicedStep, follows_slices: bool) -> str | None:
        """Returns a note on a loss that is no mean over samples, if the wrapper only follows it."""
        pairs = list(zip(sliced.losses, self._whole_losses, strict=True))
        both = zip(itertools.chain(*sliced.losses), itertools.chain(*self._losses), strict=True)
        if any(math.isnan(plain) and math.isnan(wrapped) for plain, wrapped in both):
            return report.OWN_TOKENS  # a slice has none
        if not follows_slices:
            return None
        if all(abs(sum(by_slice) - whole) <= self._loss_limit(whole) for by_slice, whole in pairs):
            return report.SUMMED
        # A mean that weighs the slices unequally still lies between them.
        for by_slice, whole in pairs:
            limit = self._loss_limit(whole)
            if not min(by_slice) - limit <= whole <= max(by_slice) + limit:
                return report.SAMPLES_INTERACT
        return report.OWN_TOKENS

    def _raise_if_any(self, found: list[Difference], *notes: str | None) -> None:
        self._comparator.raise_if_any(found, *notes, backward_order=self._reference.backward_order)

    def _explain_gradients(self, wrong: list[Difference]) -> list[str | None]:
        """Returns notes on gradients that are wrong though the loss agreed. Collective.

        An untrained model's loss barely depends on its outputs, so a wrong forward pass often shows
        first in the gradients. It spoils even those of the weight and bias nearest the loss.
        """
        reference, run = self._reference, self._run
        nearest = reference.backward_order[:2]
        if exchange.on_any_rank(any(difference.parameter in nearest for difference in wrong)):
            last = run.split.slices - 1
            allowed = self._loss_limit(self._losses[0][last]) * _ZERO_SHARE
            allowed = exchange.gather(allowed)[0]  # the ranks must decide alike
            trace = run.trace(
                self._group[0], self._by_rank[0], last, allowed, reference, self._comparator
            )
            notes: list[str | None] = []
            if trace.mixes_slices:
                notes.append(report.slices_are_mixed(run.split))
            if trace.border and trace.border.first is not None:
                notes += [report.FORWARD_DIFFERS, str(trace.border)]
            if notes:
                return notes
        if len(self._group) > 1 and run.is_custom and not run.wrapped.can_skip_sync:
            return [report.SYNC_IN_EVERY_BATCH]
        return []

    def _explain_loss(self, sliced: SlicedStep, means: list[float]) -> list[str | None]:
        """Returns notes on where the first wrong loss comes from. Collective."""
        comparator, reference = self._comparator, self._reference
        buffers = [name for name in reference.unequal_at_start if name not in self._whole]
        notes: list[str | None] = []
        if comparator.step == 1 and buffers:
            notes.append(report.unequal_at_start(buffers))
        own = [
            (batch, index, self._loss_limit(wanted))
            for batch, by_slice in enumerate(sliced.losses)
            for index, wanted in enumerate(by_slice)
            if scalar_difference(self._losses[batch][index], wanted, self._loss_limit(wanted))
        ]
        # Ranks may judge a close case differently, but they must run the same batch.
        wrong = [case for cases in exchange.gather(own) for case in cases]
        if not wrong:
            return notes
        # Its last wrong slice, since under a causal mask the first depends on no other.
        batch, index, allowed = min(wrong, key=lambda case: (case[0], -case[1]))
        trace = self._run.trace(
            self._group[batch], self._by_rank[batch], index, allowed, reference, comparator
        )
        if not trace.repeats:
            return [*notes, report.NOT_REPEATED]
        border = str(trace.border) if trace.border else None
        if trace.mixes_slices:
            return [*notes, report.slices_are_mixed(self._run.split), border]
        maybe_precision = trace.is_narrower or border is None
        is_close = not self._compare_losses(self._losses, means, 0.02)
        if maybe_precision and is_close and comparator.step == 1 and comparator.given_rtol is None:
            notes = notes or [report.LOWER_PRECISION]
        return [*notes, border]

    def _loss_limit(self, expected: float) -> float:
        return self._loss_floor + self._comparator.rtol * abs(expected)

    def _compare_losses(
        self, losses: Sequence[Sequence[float]], wanted: list[float], rtol: float
    ) -> list[Difference]:
        """Compares each batch's loss, which is the mean over its slices."""
        found = []
        for index, (by_slice, expected) in enumerate(zip(losses, wanted, strict=True)):
            mean = sum(by_slice) / len(by_slice)
            if detail := scalar_difference(mean, expected, self._loss_floor + rtol * abs(expected)):
                detail += _mean_of("the ranks' losses", self._by_rank[index])
                found.append(Difference(self._loss_name(index), detail))
        return found

    def _compare_own_losses(self, sliced: SlicedStep) -> list[Difference]:
        """Compares the loss of this rank's slice, if this rank's own loss is off too."""
        found, split = [], self._run.split
        for index, by_rank in enumerate(self._by_rank):
            own, mean = by_rank[dist.get_rank()], self._losses[index][split.own_slice]
            wanted = sliced.losses[index][split.own_slice]
            allowed = self._loss_limit(wanted)
            if own is None or not scalar_difference(own, wanted, allowed):
                continue
            if detail := scalar_difference(mean, wanted, allowed):
                if split.slices > 1:
                    detail += "\nboth are for this rank's slice of the batch"
                peers = [by_rank[rank] for rank in split.ranks_of(split.own_slice)]
                detail += _mean_of("those of the ranks with these samples", peers)
                found.append(Difference(self._loss_name(index), detail))
        return found

    def _loss_name(self, index: int) -> str:
        if len(self._group) == 1:
            return "the loss"
        return f"the loss of batches[{(self._comparator.step - 1) * len(self._group) + index}]"

    def _compare_sliced(self, sliced: SlicedStep) -> list[Difference]:
        """Compares the gradients with the mean of the slices' gradients. Collective."""
        comparator = self._comparator
        expected = {
            n: g if g is None else sliced.gradients.get(n, g) for n, g in self._whole.items()
        }
        allowed = {
            name: comparator.atol
            + comparator.rtol * max(largest(gradient), sliced.sizes.get(name, 0.0))
            for name, gradient in expected.items()
        }
        found = comparator.compare("gradient of", self.gradients, expected, allowed)
        if not exchange.on_any_rank(bool(found)):
            return []
        # A gradient that is zero in theory, as for attention's key bias, is all rounding. Unlike
        # one that is merely small, it changes when the same sums are rounded another way.
        rescaled = self._reference.rerun(self._group, 1, scale=0.7)
        floor = comparator.rtol * _ZERO_SHARE * max(sliced.sizes.values(), default=0.0)
        for name, gradient in self._whole.items():
            if gradient is not None:
                whole = dense(gradient)
                noise = max(largest(whole - r.gradients.get(name, 0.0)) for r in (sliced, rescaled))
                if noise >= comparator.rtol * largest(whole) / 4:
                    allowed[name] += floor
        return comparator.compare("gradient of", self.gradients, expected, allowed)

    def _slices_matter(self, sliced: SlicedStep) -> bool:
        """Returns whether slicing the batch changes one process's result beyond rounding."""
        rtol = self._comparator.rtol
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


def _mean_of(what: str, by_rank: Sequence[float | None]) -> str:
    """Returns a line that lists the losses behind a mean, if they are not all the same."""
    losses = [f"{loss:.8g}" for loss in by_rank if loss is not None]
    if len(set(losses)) < 2:
        return ""
    return f"\nthe wrapped loss is the mean of {what}: {', '.join(losses)}"
