"""From each rank's full gradients to the shards of their mean."""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .. import _collectives
from .._checksum import quick_checksum
from . import order
from .flat import Flat
from .fsdp_tensor import whole_run
from .groups import Groups, assert_on_device, is_free_to_read
from .guards import PendingGrad, refuse_second_derivative
from .order import SAME_UNITS, Step

Grads = list[torch.Tensor | None]

_CLIPPING = Step("clip", "calls clip_grad_norm_()", "clip_grad_norm_()")

_PARTED = (
    "the ranks' copies of the parameters have come to differ. Something changed them on some "
    "ranks only, or by values that differ, such as random ones. Make such a change inside "
    "FSDP.summon_full_params(model), so that all take the same values."
)

# Flats with sums left by no_sync(). Not weak: ranks collect garbage at different times.
_deferred: dict[Flat, None] = {}


@dataclass(frozen=True)
class _Reduction:
    flat: Flat
    used: list[bool]  # by this rank
    pending: _collectives.Pending


class Reducer:
    """The gradients of one backward. One reduction at a time runs beside the compute.

    With HYBRID_SHARD, so does one sum between replicas: that of the reduction before.
    """

    def __init__(self) -> None:
        self.creates_graph = False  # backward(create_graph=True)
        self._sums: dict[Flat, Grads] = {}
        self._running: _Reduction | None = None
        self._between_replicas: _Reduction | None = None
        self._used: dict[Flat, list[bool]] = {}
        # Shards of parameters that this rank did not use: gradients only if another rank did.
        self._unclaimed: dict[tuple[Flat, int], torch.Tensor] = {}

    def add(self, flat: Flat, grads: Grads) -> None:
        if flat in self._sums:
            grads = [_sum(*pair) for pair in zip(self._sums[flat], grads, strict=True)]
        self._sums[flat] = grads

    def reduce(self, flat: Flat) -> None:
        """Every rank calls this for the same flats in the same order, whatever it has added."""
        grads = self._sums.pop(flat, None) or [None] * len(flat.parameters)
        if not flat.syncs:
            _defer(flat, grads)
            return
        self._collect()
        if flat in _deferred:
            del _deferred[flat]
            grads = [_sum(_resume(p), g) for p, g in zip(flat.parameters, grads, strict=True)]
        if flat not in self._used:
            _note_earlier_gradients(flat)
        # Zeroing what no_sync() left gives a `.grad` only to the ranks that used the parameter.
        pairs = zip(grads, flat.parameters, strict=True)
        used = [grad is not None or parameter.grad is not None for grad, parameter in pairs]
        self._running = _Reduction(flat, used, _start(flat, grads))
        before = self._used.get(flat, used)
        self._used[flat] = [a or b for a, b in zip(before, used, strict=True)]

    def finish(self) -> None:
        for flat in sorted(self._sums, key=lambda flat: flat.serial):
            self.reduce(flat)
        # Units that ran only in earlier microbatches.
        active = {flat.groups for flat in self._used}
        for flat in [flat for flat in _deferred if flat.syncs and flat.groups in active]:
            self.reduce(flat)
        by_groups = defaultdict(list)
        for flat in self._used:
            by_groups[flat.groups].append(flat)
        # Before the last reduction is collected, so that the two overlap.
        votes = [(flats, self._vote(groups, flats)) for groups, flats in by_groups.items()]
        self._collect()
        self._collect()  # what that passed on to the replicas
        for flats, result in votes:
            self._settle_unclaimed(flats, result)
        if self.creates_graph:
            self._refuse_second_derivatives()

    def _refuse_second_derivatives(self) -> None:
        """A loss would otherwise take these gradients for constants."""
        for flat in self._used:
            for parameter in flat.parameters:
                if parameter.grad is not None:
                    parameter.grad.requires_grad_().register_hook(refuse_second_derivative)

    def _collect(self) -> None:
        """Moves each reduction under way one stage on."""
        running, self._running = self._running, None
        replicated, self._between_replicas = self._between_replicas, None
        if replicated is not None:
            self._deliver(replicated)
        if running is None:
            return
        flat = running.flat
        if flat.sharded and flat.groups.replicate is not None:
            pending = _sum_replicas(flat, running.pending.wait())
            self._between_replicas = _Reduction(flat, running.used, pending)
        else:
            self._deliver(running)

    def _deliver(self, reduction: _Reduction) -> None:
        flat = reduction.flat
        chunk = reduction.pending.wait().to(flat.chunk.dtype)
        if not _divides_first(flat):
            chunk /= flat.groups.size
        for index, shard in enumerate(flat.split(chunk)):
            if (flat, index) in self._unclaimed:
                shard += self._unclaimed.pop((flat, index))
            if (earlier := flat.grad_shard(index)) is not None:
                earlier.add_(shard)
            elif reduction.used[index]:
                flat.set_grad(index, shard)
            else:
                self._unclaimed[flat, index] = shard

    def _vote(self, groups: Groups, flats: list[Flat]) -> torch.Tensor:
        """Whether any rank used each parameter; then the bounds of three checksums.

        They are of the ledger of scalars, of the weights if they have replicas, and of the units.
        """
        digest = zlib.crc32(repr([flat.serial for flat in flats]).encode())
        flags = [used for flat in flats for used in self._used[flat]]
        votes = flats[0].chunk.new_ones(len(flags) + 6, dtype=torch.int64)
        if not all(flags):
            votes[:-6].copy_(torch.tensor(flags, device="cpu"), non_blocking=True)
        weights = votes[-4:-2].zero_()
        votes[-2].fill_(digest)
        votes[-1].fill_(-digest)
        step = Step(f"vote {digest}", "ends its backward")
        if groups.replicate is not None:
            for flat in flats:
                weights[0].add_(quick_checksum(flat.chunk))
            weights[1].sub_(weights[0])
            order.all_reduce([groups.replicate], step, votes, dist.ReduceOp.MAX)
            # Each shard has another checksum, so only the verdict goes on to the shard group.
            weights[0].copy_(weights.sum() != 0)
            weights[1].zero_()
        ledger = flats[0].ledger.take()
        votes[-6].fill_(ledger)
        votes[-5].fill_(-ledger)
        if groups.shard is not None:
            order.all_reduce([groups.shard], step, votes, dist.ReduceOp.MAX)
        return votes

    def _settle_unclaimed(self, flats: list[Flat], votes: torch.Tensor) -> None:
        if not (self._unclaimed or is_free_to_read(votes)):
            assert_on_device(votes[-1] == -votes[-2], SAME_UNITS)
            flats[0].ledger.require_equal(votes[-5] == -votes[-6], waits=False)
            if flats[0].groups.replicate is not None:
                assert_on_device(votes[-4] == 0, _PARTED)
            return
        *anywhere, highest_ledger, lowest_ledger, have_parted, _, highest, lowest = votes.tolist()
        if highest != -lowest:
            names = ", ".join(flat.unit_name for flat in flats)
            raise RuntimeError(f"this rank's backward ran {names}; another's did not. {SAME_UNITS}")
        if highest_ledger != -lowest_ledger:
            flats[0].ledger.require_equal(votes[-5] == -votes[-6], waits=True)
        if have_parted:
            raise RuntimeError(_PARTED)
        keys = [(flat, index) for flat in flats for index in range(len(flat.parameters))]
        for key, used in zip(keys, anywhere, strict=True):
            if used and key in self._unclaimed:
                key[0].set_grad(key[1], self._unclaimed[key])


def _note_earlier_gradients(flat: Flat) -> None:
    """Lets the ranks find out if only some have dropped what this backward adds to."""
    for index, parameter in enumerate(flat.parameters):
        if (grad := parameter.grad) is not None:
            if (run := whole_run(grad)) and run.is_blank:
                run.is_blank = False
            else:
                flat.ledger.add(flat.ledger.origin(flat.serial, index))


def _sum(one: torch.Tensor | None, other: torch.Tensor | None) -> torch.Tensor | None:
    return other if one is None else one if other is None else one + other


def _divides_first(flat: Flat) -> bool:
    return flat.reduce_dtype == torch.float16  # where the sum may overflow and the mean not


def _start(flat: Flat, grads: Grads) -> _collectives.Pending:
    groups = flat.groups
    whole = flat.join(grads).to(flat.reduce_dtype)
    if _divides_first(flat):
        whole /= groups.size
    if groups.shard is None:
        return _sum_replicas(flat, whole)
    rows = whole.view(groups.shard_count, -1)
    scatter = functools.partial(_collectives.reduce_scatter, rows, groups.shard, overwrite=True)
    return order.start(groups.shard, _reducing(flat), scatter)


def _sum_replicas(flat: Flat, grads: torch.Tensor) -> _collectives.Pending:
    group = flat.groups.replicate
    if group is None:
        return _collectives.Pending((), lambda: grads)
    return order.start(group, _reducing(flat), lambda: _collectives.all_reduce(grads, group))


def _reducing(flat: Flat) -> Step:
    contrast = f"this rank's backward ran {flat.unit_name}; another's did not, and that rank"
    doing = f"reduces the gradients of {flat.unit_name}"
    return Step(f"reduce {flat.serial}", doing, contrast=contrast)


def _defer(flat: Flat, grads: Grads) -> None:
    _deferred[flat] = None
    for index, (parameter, grad) in enumerate(zip(flat.parameters, grads, strict=True)):
        if grad is None:
            continue
        pending = parameter.grad
        if not isinstance(pending, PendingGrad):
            parameter.grad = pending = PendingGrad.of(flat, index)
        if pending.unreduced is None:
            # A copy, since autograd may have given the same tensor to others.
            pending.unreduced = grad.to(parameter.dtype, copy=True)
        else:
            pending.unreduced += grad


def _resume(parameter: torch.Tensor) -> torch.Tensor | None:
    """Takes back the sum that `_defer` left on a parameter."""
    pending = parameter.grad
    if not isinstance(pending, PendingGrad):
        return None
    parameter.grad = pending.earlier
    return pending.unreduced


@torch.no_grad()
def clip(flats: Sequence[Flat], max_norm: float, norm_type: float) -> torch.Tensor:
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or inf, not {norm_type}")
    if any(flat.summoned for flat in flats):
        raise RuntimeError("call clip_grad_norm_() outside summon_full_params()")
    if not flats:
        return torch.tensor(0.0)
    device = flats[0].chunk.device
    wide = any(flat.chunk.dtype in (torch.float64, torch.complex128) for flat in flats)
    zero = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)
    for ledger in {flat.ledger for flat in flats if flat.sharded}:
        ledger.note([max_norm, norm_type])
    grads = []
    norms: dict[dist.ProcessGroup | None, list[torch.Tensor]] = {}
    for flat in flats:
        found = norms.setdefault(flat.groups.shard, [zero])
        for index in range(len(flat.parameters)):
            if (grad := flat.grad_shard(index)) is not None and grad.numel():
                grads.append(grad)
                dtype = torch.promote_types(grad.dtype, torch.float32)
                found.append(torch.linalg.vector_norm(grad, norm_type, dtype=dtype).to(zero))
    parts = []
    for group, found in norms.items():
        part = torch.linalg.vector_norm(torch.stack(found), norm_type).reshape(1)
        if group is not None:
            gather = functools.partial(_collectives.all_gather, part, group)
            part = order.start(group, _CLIPPING, gather).wait()[:, 0]
        parts.append(part)
    total: torch.Tensor = torch.linalg.vector_norm(torch.cat(parts), norm_type)
    if max_norm != math.inf:
        scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for grad in grads:
            grad *= scale.to(grad.device)
    return total
