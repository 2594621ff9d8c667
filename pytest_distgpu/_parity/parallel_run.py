"""Runs the wrapped model on a slice, collects the ranks' losses, and traces a wrong one."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import batches, exchange, outputs, report
from .comparator import Comparator
from .compare import difference, largest
from .data_parallel import DataSplit
from .layout import Layout
from .reference import Reference
from .wrappers import WrappedModel, whole_copy

__tracebackhide__ = True

ByRank = Sequence[float | None]  # a rank may have no loss, as in a pipeline


@dataclass(frozen=True)
class Trace:
    """What running a batch again showed. It is the same on all ranks."""

    repeats: bool = True  # the loss was what it had been
    border: report.OutputBorder | None = None
    mixes_slices: bool = False  # a rank's loss depends on the samples of another slice
    is_narrower: bool = False  # some output has a lower precision than any of the reference's


@dataclass(frozen=True)
class ParallelRun:
    """The wrapped model, and all that it takes to run it."""

    wrapped: WrappedModel
    layout: Layout
    split: DataSplit
    forward_backward: Callable[[Any, Any], object]
    is_custom: bool  # the caller gave forward_backward
    is_data_parallel_only: bool  # the caller gave neither that nor data_parallel

    def losses(self, group: list[Any], step: int) -> list[ByRank]:
        """Accumulates the gradients of one step's batches, and returns their losses. Collective."""
        own = []
        for count, batch in enumerate(group, 1):
            with self.wrapped.no_sync() if count < len(group) else contextlib.nullcontext():
                own.append(self._run(batch, self.split.own_slice))
        by_batch = list(zip(*exchange.gather(own), strict=True))
        for by_rank in by_batch:
            self._require_losses(by_rank, step)
        return list(by_batch)

    def trace(
        self,
        batch: Any,
        losses: ByRank,
        wrong_slice: int,
        allowed: float,
        reference: Reference,
        comparator: Comparator,
    ) -> Trace:
        """Runs a batch that went wrong again, to look for a fault in its forward pass. Collective.

        This spoils the gradients. The loss of `wrong_slice` has changed if it moves by `allowed`.
        """
        ranks = self.split.ranks_of(wrong_slice)
        modules = outputs.counterparts(self.wrapped, self.layout, reference.model)
        with outputs.recording(modules, skip_forwarded=True) as actual:
            again = self._try_again(batch, self.split.own_slice)
        if again is None:
            return Trace()
        if _changed(losses, again, ranks, allowed):
            return Trace(repeats=False)
        with outputs.recording(reference.model.named_modules()) as expected:
            reference.rerun([batch], 1)
        with outputs.recording(reference.model.named_modules()) as of_own_slice:
            plain_loss = self._plain_loss(reference, batch, self.split.own_slice)
        border = outputs.locate(actual, expected, of_own_slice, self.split, comparator)

        if self.split.slices > 1 and comparator.step == 1:
            with outputs.recording(modules, skip_forwarded=True) as given_alike:
                alike = self._try_again(batch, wrong_slice)
            # A loss in half precision is often too coarse to show the change.
            moved = self.split.own_slice == wrong_slice and _moved(actual, given_alike, comparator)
            # A loss that counts the tokens of all ranks rightly changes, and so does the plain one.
            shift = abs(self._plain_loss(reference, batch, wrong_slice) - plain_loss)
            is_global = exchange.on_any_rank(
                self.split.own_slice == wrong_slice and shift > allowed
            )
            changed = alike and not is_global and _changed(losses, alike, ranks, allowed)
            if alike and (changed or exchange.on_any_rank(moved)):
                return Trace(border=border, mixes_slices=True)
        is_narrower = exchange.on_any_rank(_coarsest(actual) > _coarsest(expected))
        return Trace(border=border, is_narrower=is_narrower)

    def _plain_loss(self, reference: Reference, batch: Any, index: int) -> float:
        return reference.rerun([batches.cut(batch, index, self.split.slices)], 1).losses[0][0]

    def _run(self, batch: Any, index: int) -> float | str | None:
        """Returns the loss of one slice, None, or a description of what came instead."""
        part = batches.cut(batch, index, self.split.slices)
        loss = self.forward_backward(self.wrapped.module, part)
        if isinstance(loss, torch.Tensor):
            return float(whole_copy(loss)) if loss.numel() == 1 else f"shape {list(loss.shape)}"
        if isinstance(loss, numbers.Real):
            return float(loss)
        return None if loss is None else type(loss).__name__

    def _try_again(self, batch: Any, index: int) -> ByRank | None:
        """Returns the ranks' losses, or None if the model cannot run a second time. Collective."""
        try:
            own = self._run(batch, index)
        except Exception as error:  # which must not take the place of the ParityError
            own = type(error).__name__
        by_rank = exchange.gather(own)
        return None if any(isinstance(loss, str) for loss in by_rank) else by_rank

    def _require_losses(self, by_rank: Sequence[float | str | None], step: int) -> None:
        for rank, loss in enumerate(by_rank):
            if isinstance(loss, str):
                raise TypeError(
                    "forward_backward must return the mean loss, as a number or a tensor of one "
                    f"element, or None on a rank that has none; got {loss} on rank {rank}."
                )
        if all(loss is None for loss in by_rank):
            raise ValueError(
                "forward_backward returned None on every rank, so there is no loss to compare. "
                "Return the mean loss on the ranks that have it, such as a pipeline's last stage."
            )
        for ranks in map(self.split.ranks_of, range(self.split.slices)):
            if all(by_rank[rank] is None for rank in ranks):
                raise report.slice_without_loss(step, ranks, self.split)


def _changed(before: ByRank, after: ByRank, ranks: Sequence[int], allowed: float) -> bool:
    """One of these ranks has another loss than it had."""
    return any(abs((before[rank] or 0.0) - (after[rank] or 0.0)) > allowed for rank in ranks)


def _moved(
    before: dict[str, outputs.Outputs], after: dict[str, outputs.Outputs], comparator: Comparator
) -> bool:
    """This rank's last module has another output than it had."""
    if not (before and after):
        return False
    old, new = (
        next(reversed(side.values())).values[-1].nan_to_num(0, 0, 0) for side in (before, after)
    )
    return bool(difference(new, old, comparator.atol + comparator.rtol * largest(old)))


def _coarsest(recorded: dict[str, outputs.Outputs]) -> float:
    """The machine epsilon of the narrowest dtype among the outputs."""
    dtypes = {value.dtype for output in recorded.values() for value in output.values}
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
