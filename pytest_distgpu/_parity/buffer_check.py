"""Compares the wrapped model's buffers with the reference's.

A buffer may rightly differ: training can make it depend on a rank's samples, and model parallelism
can cut it. So each is held to the strictest of these rules that applies to it.

1. It equals the reference's, if the model is only data-parallel.
2. It keeps the value that it had after wrapping, as long as nothing writes to the reference's.
3. It is finite where the reference's is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from . import exchange, report
from .comparator import Comparator
from .compare import Difference, default_rtol, dense, difference, is_inexact, largest
from .parallel_run import ParallelRun
from .reference import Reference

__tracebackhide__ = True

Buffers = Mapping[str, torch.Tensor]


class BufferCheck:
    """Create it after wrapping, and before the first step. Every method is collective."""

    def __init__(self, comparator: Comparator, reference: Reference, run: ParallelRun) -> None:
        self._comparator, self._reference, self._run = comparator, reference, run
        self._plain_start = reference.buffers()
        self._own_start = run.wrapped.buffers()
        self._is_replica = run.is_data_parallel_only and run.layout.is_whole
        self._by_rank = set(reference.unequal_at_start)  # only rule 3 applies to these
        self._follows_samples = False  # some buffer has been seen to
        self._exist = exchange.on_any_rank(bool(self._plain_start))

    def check_start(self) -> None:
        if self._exist:
            found = self._not_finite(self._own_start, self._plain_start)
            if self._is_replica:
                found += self._compare(self._own_start, self._plain_start)
            self._comparator.raise_if_any(found)

    def check_finite(self) -> None:
        if self._exist:
            found = self._not_finite(self._run.wrapped.buffers(), self._reference.buffers())
            self._comparator.raise_if_any(found)

    def check_passes(self, group: list[Any]) -> None:
        """Checks what the step's forward and backward passes left, before the weights change."""
        plain = self._reference.buffers()
        self._exist = self._exist or exchange.on_any_rank(bool(plain))  # a cache is made late
        if not self._exist:
            return
        actual = self._run.wrapped.buffers()
        self._comparator.raise_if_any(self._not_finite(actual, plain))
        expected = self._expected(plain)
        if not exchange.on_any_rank(bool(self._compare(actual, expected))):
            return
        by_slice = self._reference.rerun(group, self._run.split.slices).buffers
        following = set()
        for name in list(expected):
            values = [buffers.get(name) for buffers in by_slice]
            if not any(self._differs(value, plain[name]) for value in values):
                continue
            following.add(name)
            first = values[0]
            is_alike = not any(self._differs(value, first) for value in values)
            is_synced = not self._differs(actual.get(name), plain[name])
            if self._is_replica and first is not None and is_alike and not is_synced:
                expected[name] = first  # as is a count of the samples that a rank has seen
            else:
                del expected[name]
        self._comparator.raise_if_any(self._compare(actual, expected), report.BUFFER)
        # From here on, the reference's values of these have another history than a rank's.
        following = {name for names in exchange.gather(sorted(following)) for name in names}
        self._by_rank |= following
        self._follows_samples |= bool(following)

    def _expected(self, plain: Buffers) -> dict[str, torch.Tensor]:
        """What each buffer must be by rule 1 or 2."""
        expected = {}
        reachable = self._run.wrapped.registered_buffers()
        for name, value in plain.items():
            if self._is_constant(name, value) and name in self._own_start:
                expected[name] = self._own_start[name]
            # One that changes may be computed from one that follows a rank's samples.
            elif self._is_replica and name in reachable and not self._follows_samples:
                expected[name] = value
        return expected

    def _is_constant(self, name: str, value: torch.Tensor) -> bool:
        """Also compares the values, since a write through `.data` leaves no other trace."""
        start = self._plain_start.get(name)
        if start is None or name in self._reference.written_buffers or start.shape != value.shape:
            return False
        return bool(((start == value) | (start.isnan() & value.isnan())).all())

    def _compare(self, actual: Buffers, expected: Buffers) -> list[Difference]:
        return [
            Difference(f"the buffer {name!r}", detail)
            for name, value in expected.items()
            if name in actual and name not in self._by_rank
            if (detail := self._differs(actual[name], value))
        ]

    def _differs(self, actual: torch.Tensor | None, expected: torch.Tensor | None) -> str | None:
        if actual is None or expected is None or actual.shape != expected.shape:
            return difference(actual, expected, 0.0)
        if not (is_inexact(actual.dtype) or is_inexact(expected.dtype)):
            return difference(actual.double(), expected.double(), 0.0)
        # Mixed precision may have cast it.
        rtol = max(self._comparator.rtol, default_rtol([actual.dtype, expected.dtype]))
        if actual.dtype == expected.dtype and self._comparator.given_rtol is not None:
            rtol = self._comparator.given_rtol
        allowed = self._comparator.atol + rtol * largest(expected)
        actual, expected = dense(actual).cpu(), dense(expected).cpu()
        both_nan = actual.isnan() & expected.isnan()
        return difference(
            actual.masked_fill(both_nan, 0), expected.masked_fill(both_nan, 0), allowed
        )

    def _not_finite(self, actual: Buffers, plain: Buffers) -> list[Difference]:
        found = []
        for name, value in actual.items():
            if name not in plain:
                continue
            wrong, is_finite = ~dense(value).isfinite().cpu(), dense(plain[name]).isfinite().cpu()
            wrong &= is_finite if is_finite.shape == wrong.shape else is_finite.all()
            if wrong.any():
                place = wrong.nonzero()[0].tolist()
                detail = f"wrapped: {dense(value)[tuple(place)].item()}; one process: finite"
                if place:
                    count = f"{int(wrong.sum())} of {wrong.numel()} elements"
                    detail = f"{count}, the first at {place}\n{detail}"
                found.append(Difference(f"the buffer {name!r}", detail))
        return found
