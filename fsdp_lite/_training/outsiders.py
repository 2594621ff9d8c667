"""Keeps parameters outside every wrapper from parting in silence.

An *outsider* is such a parameter in an optimizer that also holds wrapped ones. If all ranks have
equal values for it at the first step, it is a replica, and a step on gradients that differ is an
error. Otherwise it is the rank's own, as an expert or a pipeline stage is.
"""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._checksum import checksum
from . import order
from .groups import Groups, assert_on_device, is_free_to_read
from .order import Step

_STEP = Step("outsiders", "steps its optimizer", "optimizer.step()")
_ADVICE = (
    "Make it part of the wrapped module, or all-reduce its gradient before the step. If each rank "
    "is to train a copy of its own, give it an optimizer of its own."
)

_wrapped: Any = WeakIdKeyDictionary()  # the groups of each parameter that a wrapper has taken


def note_wrapped(parameter: torch.Tensor, groups: Groups) -> None:
    _wrapped[parameter] = groups


class Outsiders:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._group_count = 0  # of the optimizer, when its replicas were found
        self._groups = Groups(None, None)
        self._device = torch.device("cpu")
        self._replicas: list[tuple[str, torch.Tensor]] = []
        self._has_passed = False  # the first check waits for the device, so that it can raise

    def check(self, optimizer: Optimizer) -> None:
        """Raises on every rank if their gradients differ. With no replica, it sends nothing."""
        if len(optimizer.param_groups) != self._group_count:
            self._group_count = len(optimizer.param_groups)
            self._find_replicas(optimizer)
        if not self._replicas:
            return
        absent = torch.zeros((), dtype=torch.int64, device=self._device)
        grads = (parameter.grad for _, parameter in self._replicas)
        sums = torch.stack([absent if g is None else checksum(g).to(absent) + 1 for g in grads])
        bounds = torch.stack([sums, -sums])
        order.all_reduce(self._groups.both, _STEP, bounds, dist.ReduceOp.MAX)
        agree = bounds.sum(0) == 0
        if not is_free_to_read(agree) and self._has_passed:
            assert_on_device(agree.all(), _message("a parameter"))
            return
        for (name, _), agrees in zip(self._replicas, agree.tolist(), strict=True):
            if not agrees:
                raise RuntimeError(_message(name))
        self._has_passed = True

    def _find_replicas(self, optimizer: Optimizer) -> None:
        """Ranks may hold different outsiders, or none, so they compare them through the store."""
        found: dict[str, tuple[str, torch.Tensor]] = {}
        inside, outside = [], []
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter in _wrapped:
                    inside.append(parameter)
                elif type(parameter) in (nn.Parameter, torch.Tensor):
                    shape = tuple(parameter.shape)
                    outside.append(
                        (f"parameter {index} of group {number}, of shape {shape},", parameter)
                    )
        self._has_passed = False
        if not inside:
            return
        widest = max(inside, key=lambda parameter: _wrapped[parameter].size)
        self._groups, self._device = _wrapped[widest], widest.device
        for name, parameter in outside:
            key = f"{tuple(parameter.shape)} {checksum(parameter).item()}"
            while key in found:
                key += "'"
            found[key] = name, parameter
        common = sorted(found)
        for ranks in self._groups.both:
            offers = order.exchange(ranks, json.dumps(common), waits=bool(common))
            common = sorted(set(common).intersection(*map(json.loads, offers)))
        self._replicas = [found[key] for key in common]


def _message(name: str) -> str:
    return (
        f"{name} in this optimizer is outside every wrapper, and its gradient differs between "
        f"ranks, so the step would part their copies. {_ADVICE}"
    )
