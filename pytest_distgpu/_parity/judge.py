"""Compares sets of tensors, and brings the ranks to one verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from . import exchange, report
from .compare import Difference, default_rtol, difference, largest
from .wrappers import Tensors

__tracebackhide__ = True


class Judge:
    def __init__(self, model: nn.Module, rtol: float | None, atol: float | None) -> None:
        self.given_rtol, self.given_atol = rtol, atol
        self.atol = atol or 0.0
        self.dtypes = {parameter.dtype for parameter in model.parameters()}
        self.step = 0
        first = {parameter: name for name, parameter in model.named_parameters()}
        # From every name of a parameter to its first: a tied one has several.
        self._aliases = {n: first[p] for n, p in model.named_parameters(remove_duplicate=False)}

    @property
    def rtol(self) -> float:
        return default_rtol(self.dtypes) if self.given_rtol is None else self.given_rtol

    def relative_to(self, expected: Tensors, slack: float = 1) -> dict[str, float]:
        return {name: self.atol + slack * self.rtol * largest(t) for name, t in expected.items()}

    def compare(
        self,
        kind: str,
        actual: Tensors,
        expected: Tensors,
        allowed: Mapping[str, float | torch.Tensor],
    ) -> list[Difference]:
        found = []
        for name, first in self._aliases.items():
            got, wanted = actual.get(name), expected[first]
            if name != first and (name not in actual or got is actual.get(first)):
                continue
            if detail := difference(got, wanted, allowed[first]):
                if (got is None) != (wanted is None) and not largest(got) + largest(wanted):
                    detail += f"\n{report.NONE_IS_NOT_ZERO}"
                found.append(Difference(f"the {kind} {name!r}", detail))
        return found

    def settle(self, found: Sequence[Difference], *notes: str | None) -> None:
        """Raises the same error on every rank, if any rank found a difference. Collective."""
        mine = [found[0].what, found[0].detail, len(found) - 1, notes] if found else None
        firsts = exchange.gather(mine)
        if ranks := [rank for rank, first in enumerate(firsts) if first]:
            what, detail, others, remarks = firsts[ranks[0]]
            ranks = [rank for rank in ranks if firsts[rank][0] == what]
            remarks = [remark for remark in remarks if remark]
            raise report.error(self.step, ranks, Difference(what, detail), others, remarks)
