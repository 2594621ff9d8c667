"""Trains the reference and the wrapped model side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from . import report
from .backward import BackwardCheck
from .buffer_check import BufferCheck
from .clipping import ClipCheck
from .comparator import Comparator
from .compare import Shard, dense, is_inexact, largest
from .parallel_run import ParallelRun
from .reference import Reference

__tracebackhide__ = True


class Trainer:
    """Takes each step with both models, and compares them after each part of it."""

    def __init__(
        self,
        comparator: Comparator,
        reference: Reference,
        run: ParallelRun,
        optimizer: Callable[[list[nn.Parameter]], Any],
    ) -> None:
        self._comparator, self._reference, self._run = comparator, reference, run
        self._buffers = BufferCheck(comparator, reference, run)
        self._clipping = ClipCheck(comparator, reference, run)
        self._optimizers = []
        for module in (reference.model, run.wrapped.module):
            parameters = list(module.parameters())
            if not parameters and not run.layout.placements:  # a stage may have none
                continue
            built = optimizer(parameters)
            if not all(hasattr(built, name) for name in ("step", "zero_grad", "param_groups")):
                raise TypeError(
                    f"optimizer(params) returned {type(built).__name__}, not an optimizer."
                )
            self._optimizers.append((module, built))

    def reject_optimizer_of(self, model: nn.Module) -> None:
        """Raises if the optimizer holds the caller's own model: it would move neither copy."""
        _, optimizer = self._optimizers[0]
        if not _held(optimizer).isdisjoint(model.parameters()):
            raise ValueError(
                "optimizer(params) returned an optimizer of the original model, which is not the "
                "one that trains. Build it from the argument: lambda params: Adam(params)"
            )

    def check_start(self, shards: Sequence[Shard]) -> None:
        """Compares the weights and buffers that the wrapped model starts with. Collective."""
        expected = self._reference.weights()
        note = None
        if not self._run.wrapped.has_parity_state:
            note = report.NOT_COPIES if self._run.layout.is_probed else report.CHANGED_WEIGHTS
        if unequal := [name for name in self._reference.unequal_at_start if name in expected]:
            note = report.unequal_at_start(unequal)
        self._check_weights(shards, expected, note)
        self._buffers.check_start()

    def step(self, group: list[Any], max_norm: float | None) -> None:
        """Takes one step on these batches. Collective."""
        self._comparator.step += 1
        for module, optimizer in self._optimizers:
            optimizer.zero_grad()
            held = _held(optimizer)
            for parameter in module.parameters():
                if parameter not in held:
                    parameter.grad = None
        self._check_backward(group)
        self._buffers.check_passes(group)
        if max_norm is not None:
            self._clipping.check(max_norm)
        before = {name: weight.clone() for name, weight in self._reference.weights().items()}
        for _, optimizer in self._optimizers:
            optimizer.step()
        shards = self._run.layout.shards(self._run.wrapped.weights())
        self._check_weights(shards, before, report.OPTIMIZER)
        self._buffers.check_finite()

    def _check_backward(self, group: list[Any]) -> None:
        check = BackwardCheck(self._comparator, self._reference, self._run, group)
        check.verify()
        reference, layout = self._reference, self._run.layout
        reference.adopt_gradients(layout.assemble(check.gradients, reference.gradients()))

    def _check_weights(
        self, actual: Sequence[Shard], before: dict[str, torch.Tensor], note: str | None
    ) -> None:
        comparator, expected = self._comparator, self._reference.weights()
        allowed = {}
        for name, weight in expected.items():
            # Relative to the update, which a tolerance relative to the weight would swallow.
            update = largest(dense(weight) - dense(before[name]))
            allowed[name] = comparator.atol + comparator.rtol * update + _last_bits(weight)
        found = comparator.compare("weight", actual, expected, allowed)
        if found and any(weight.isnan().any() for weight in expected.values()):
            note = report.NOT_FINITE
        comparator.raise_if_any(found, note)
        self._reference.adopt_weights(self._run.layout.assemble(actual, expected))


def _held(optimizer: Any) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _last_bits(weight: torch.Tensor) -> torch.Tensor | float:
    """Returns two units in the last place of each element."""
    if not is_inexact(weight.dtype):
        return 0.0
    return dense(weight).abs().mul_(2 * torch.finfo(weight.dtype).eps)
