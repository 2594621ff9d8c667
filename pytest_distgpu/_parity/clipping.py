"""Checks the wrapped model's gradient clipping, on real gradients and on made-up ones."""

from __future__ import annotations

import math

import torch
from torch import nn

from . import exchange, report
from .comparator import Comparator
from .compare import Difference, dense, difference, scalar_difference
from .made_up import MadeUpGradients
from .parallel_run import ParallelRun
from .reference import Reference

__tracebackhide__ = True

# A float32 norm over millions of elements depends on how they are split, far more than a product.
_NORM_SLACK = 20
# It takes this many elements for that to reach the default tolerance, even if all are equal.
_ELEMENTS_PER_SLACK = 25_000
# What torch.nn.utils.clip_grad_norm_ adds to the norm. A wrapper need not do the same.
_EPSILON = 1e-6
# Made-up gradients look for whole parameters and shards, which move the norm by far more.
_MADE_UP_RTOL = 1e-2


class ClipCheck:
    """Clips both models' gradients, which must agree beforehand."""

    def __init__(self, comparator: Comparator, reference: Reference, run: ParallelRun) -> None:
        self._comparator, self._reference, self._run = comparator, reference, run
        self._tried: set[str] = set()  # the parameters that have had a made-up gradient
        is_local = not (run.layout.is_whole or run.wrapped.has_own_clipping)
        self._note = report.LOCAL_CLIPPING if is_local else None

    def check(self, max_norm: float) -> None:
        """Raises a ParityError on every rank, unless the clipping agrees. Collective."""
        norm = self._clip_both(max_norm)
        norm = exchange.gather(norm)[0]  # the ranks must decide alike
        if 0 < norm < 2 * max_norm:  # so that a clip that does nothing cannot pass
            before = min(norm, max_norm)
            note = report.clipped_again(max_norm, before / 2)
            self._clip_both(before / 2, note, extra_rtol=_EPSILON / before)
        self._check_each_parameter()

    def _clip_both(self, max_norm: float, note: str | None = None, extra_rtol: float = 0) -> float:
        """Returns the norm that the reference had."""
        comparator, reference = self._comparator, self._reference
        wrapped, layout = self._run.wrapped, self._run.layout
        wanted = float(nn.utils.clip_grad_norm_(reference.model.parameters(), max_norm))
        norm = wrapped.clip(max_norm)
        slack = _NORM_SLACK if comparator.given_rtol is None and comparator.rtol < 1e-3 else 1
        norm_slack: float = slack
        if not self._run.is_data_parallel_only:
            # The shards that a wrong norm leaves out may be a thousandth of it, or less.
            elements = sum(p.numel() for p in reference.parameters.values())
            norm_slack = min(slack, max(1, elements / _ELEMENTS_PER_SLACK))
        allowed = comparator.atol + norm_slack * comparator.rtol * wanted
        found = []
        if norm is not None and (detail := scalar_difference(float(norm), wanted, allowed)):
            found.append(Difference("the gradient norm", detail))
        actual, expected = layout.shards(wrapped.gradients()), reference.gradients()
        limits = comparator.relative_to(expected, slack, extra_rtol)
        found += comparator.compare("clipped gradient of", actual, expected, limits)
        comparator.raise_if_any(found, note, self._note)
        reference.adopt_gradients(layout.assemble(actual, expected))
        return wanted

    def _check_each_parameter(self) -> None:
        """Clips a gradient that is zero but for one parameter, which is then all of the norm."""
        gradients = {n: g for n, g in self._reference.gradients().items() if g is not None}
        own = [name for name, g in gradients.items() if g.numel() and name not in self._tried]
        names = exchange.gather(own)[0]
        if not names:
            return
        self._tried.update(names)
        rtol = max(_MADE_UP_RTOL, self._comparator.rtol)
        found = []
        with MadeUpGradients(self._run.wrapped, self._run.layout) as made_up:
            for name in made_up.writable(names):
                count = gradients[name].numel()
                value = 2.0 ** -round(math.log2(count) / 2)  # exact in any dtype, for a norm near 1
                wanted = value * math.sqrt(count)
                made_up.fill_only(name, value)
                norm = self._run.wrapped.clip(wanted / 2)
                clipped = dense(made_up.read(name))
                if norm is not None and (
                    detail := scalar_difference(float(norm), wanted, rtol * wanted)
                ):
                    found.append(
                        Difference(f"the norm of a gradient of {name!r} alone", detail, name)
                    )
                elif clipped.numel():
                    worst = clipped[(clipped - value / 2).abs().nan_to_num(math.inf).argmax()]
                    half = torch.full_like(worst, value / 2)
                    if detail := difference(worst, half, rtol * value / 2):
                        found.append(
                            Difference(f"a clipped gradient of {name!r} alone", detail, name)
                        )
        self._comparator.raise_if_any(found, report.MADE_UP, self._note)
