"""Compares a rank's shards with the reference, and brings the ranks to one verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from . import exchange, report
from .compare import Difference, Shard, default_rtol, difference, first_names, largest
from .wrappers import Tensors

__tracebackhide__ = True


class Comparator:
    """Holds the tolerances and the number of the current step."""

    def __init__(self, model: nn.Module, rtol: float | None, atol: float | None) -> None:
        self.given_rtol, self.given_atol = rtol, atol
        self.atol = atol or 0.0
        self.dtypes = {parameter.dtype for parameter in model.parameters()}
        self.step = 0
        self._first_names = first_names(model)

    @property
    def rtol(self) -> float:
        """The caller's, or the default for the coarsest dtype seen so far."""
        return default_rtol(self.dtypes) if self.given_rtol is None else self.given_rtol

    def relative_to(
        self, expected: Tensors, slack: float = 1, extra_rtol: float = 0
    ) -> dict[str, float]:
        """Returns the error that each tensor is allowed, from its largest element."""
        rtol = slack * self.rtol + extra_rtol
        return {name: self.atol + rtol * largest(t) for name, t in expected.items()}

    def compare(
        self,
        kind: str,
        shards: Sequence[Shard],
        expected: Tensors,
        allowed: Mapping[str, float | torch.Tensor],
    ) -> list[Difference]:
        """Returns a difference for each shard that is further from `expected` than allowed."""
        found = []
        for shard in shards:
            first = self._first_names[shard.name]
            got, wanted = shard.values, expected[first]
            if detail := difference(got, wanted, allowed[first], shard.index):
                if (got is None) != (wanted is None) and not largest(got) + largest(wanted):
                    detail += f"\n{report.NONE_IS_NOT_ZERO}"
                if shard.local_name != shard.name:
                    detail += f"\nthis rank holds it in {shard.local_name!r}"
                found.append(Difference(f"the {kind} {shard.name!r}", detail, first))
        return found

    def raise_if_any(
        self,
        found: Sequence[Difference],
        *notes: str | None,
        backward_order: Sequence[str] = (),
    ) -> None:
        """Raises the same error on every rank, if any rank found a difference. Collective.

        The error is about the first parameter of the model that differs. Gradients come with their
        `backward_order`, which then decides instead.
        """
        own = [list(map(dataclasses.astuple, found)), notes, backward_order] if found else None
        by_rank = {rank: sent for rank, sent in enumerate(exchange.gather(own)) if sent}
        if not by_rank:
            return
        backward_order = by_rank[min(by_rank)][2]
        names = dict.fromkeys([None, *backward_order, *self._first_names])
        position = {name: index for index, name in enumerate(names)}
        everything = [(rank, Difference(*row)) for rank, sent in by_rank.items() for row in sent[0]]
        rank, first = min(everything, key=lambda pair: position[pair[1].parameter])

        remarks = [note for note in by_rank[rank][1] if note]
        if first.parameter in backward_order:
            wrong = {item.parameter for _, item in everything}
            remarks.insert(0, report.gradient_border(backward_order, wrong))
        ranks = sorted({rank for rank, item in everything if item.what == first.what})
        others = len({item.what for _, item in everything}) - 1
        raise report.error(self.step, ranks, first, others, remarks)
