"""Trains the reference and the wrapped model side by side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import report
from .backward import BackwardCheck
from .compare import Difference, dense, largest, scalar_difference
from .judge import Judge
from .reference import Reference
from .wrappers import Tensors, Wrapped

__tracebackhide__ = True

# A float32 norm over millions of elements depends on how they are split, far more than a product.
_NORM_SLACK = 20


class Lockstep:
    def __init__(
        self,
        judge: Judge,
        reference: Reference,
        wrapped: Wrapped,
        optimizer: Callable[[list[nn.Parameter]], Any],
    ) -> None:
        self._judge, self._reference, self._wrapped = judge, reference, wrapped
        self._trainers = []
        for module in (reference.model, wrapped.module):
            built = optimizer(list(module.parameters()))
            if not all(hasattr(built, name) for name in ("step", "zero_grad", "param_groups")):
                raise TypeError(
                    f"optimizer(params) returned {type(built).__name__}, not an optimizer."
                )
            self._trainers.append((module, built))

    def require_apart_from(self, model: nn.Module) -> None:
        """An optimizer of the caller's own model would move neither copy, and so agree."""
        _, optimizer = self._trainers[0]
        if not _held(optimizer).isdisjoint(model.parameters()):
            raise ValueError(
                "optimizer(params) returned an optimizer of the original model, which is not the "
                "one that trains. Build it from the argument: lambda params: Adam(params)"
            )

    def check_start(self) -> None:
        actual, expected = self._wrapped.weights(), self._reference.weights()
        unreadable = [
            Difference(f"the weight {name!r}", _absence(actual.get(name), weight))
            for name, weight in expected.items()
            if getattr(actual.get(name), "shape", None) != weight.shape
        ]
        self._judge.settle(unreadable, report.HOOK)
        apart = [name for name in self._reference.started_apart if name in expected]
        self._check_weights(actual, expected, report.started_apart(apart) if apart else None)

    def step(self, group: list[Any], max_norm: float | None) -> None:
        self._judge.step += 1
        for module, optimizer in self._trainers:
            optimizer.zero_grad()
            held = _held(optimizer)
            for parameter in module.parameters():
                if parameter not in held:
                    parameter.grad = None
        self._check_backward(group)
        if max_norm is not None:
            self._check_clipping(max_norm)
        before = {name: weight.clone() for name, weight in self._reference.weights().items()}
        for _, optimizer in self._trainers:
            optimizer.step()
        self._check_weights(self._wrapped.weights(), before, report.OPTIMIZER)

    def _check_backward(self, group: list[Any]) -> None:
        check = BackwardCheck(self._judge, self._reference, self._wrapped, group)
        check.verify()
        self._reference.adopt_gradients(check.gradients)

    def _check_clipping(self, max_norm: float) -> None:
        judge = self._judge
        wanted = float(nn.utils.clip_grad_norm_(self._reference.model.parameters(), max_norm))
        norm = self._wrapped.clip(max_norm)
        slack = _NORM_SLACK if judge.given_rtol is None and judge.rtol < 1e-3 else 1
        allowed = judge.atol + slack * judge.rtol * wanted
        found = []
        if norm is not None and (detail := scalar_difference(float(norm), wanted, allowed)):
            found.append(Difference("the gradient norm", detail))
        actual, expected = self._wrapped.gradients(), self._reference.gradients()
        limits = judge.relative_to(expected, slack)
        judge.settle(found + judge.compare("clipped gradient of", actual, expected, limits))
        self._reference.adopt_gradients(actual)

    def _check_weights(
        self, actual: Tensors, before: dict[str, torch.Tensor], note: str | None
    ) -> None:
        judge, expected = self._judge, self._reference.weights()
        allowed = {}
        for name, weight in expected.items():
            # Relative to the update, which a tolerance relative to the weight would swallow.
            update = largest(dense(weight) - dense(before[name]))
            allowed[name] = judge.atol + judge.rtol * update + _last_bits(weight)
        found = judge.compare("weight", actual, expected, allowed)
        if found and any(weight.isnan().any() for weight in expected.values()):
            note = report.NOT_FINITE
        judge.settle(found, note)
        self._reference.adopt_weights(actual)


def _held(optimizer: Any) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _last_bits(weight: torch.Tensor) -> torch.Tensor | float:
    if not (weight.is_floating_point() or weight.is_complex()):
        return 0.0
    return dense(weight).abs().mul_(2 * torch.finfo(weight.dtype).eps)


def _absence(actual: torch.Tensor | None, expected: torch.Tensor) -> str:
    got = "no such parameter" if actual is None else f"shape {list(actual.shape)}"
    return f"wrapped: {got}; one process: shape {list(expected.shape)}"
