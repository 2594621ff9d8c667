"""DDP's all-reduce, in buckets that leave while backward is still running."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .. import _collectives
from . import engine
from .groups import Groups, batches


class Bucket:
    """Parameters whose gradients travel together, with `spare` elements after them."""

    def __init__(self, parameters: list[nn.Parameter], spare: int) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.data = parameters[0].new_zeros(sum(sizes) + spare)
        *parts, self.spare = self.data.split([*sizes, spare])
        self.views = [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]
        self._pending: _collectives.Pending | None = None

    def send(self, groups: Groups) -> None:
        self.wait()  # a backward that raised may have left it under way
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                torch.div(parameter.grad.to_dense(), groups.size, out=view)
        if groups.replicate is not None:
            self._pending = _collectives.all_reduce(self.data, groups.replicate)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()


class Buckets:
    """The trainable parameters, last first, as backward usually comes to them."""

    def __init__(self, parameters: Sequence[nn.Parameter], limit: float) -> None:
        runs = batches(reversed(parameters), limit)
        # The last bucket carries three votes on each parameter, which saves a collective.
        self.all = [Bucket(run, 3 * len(parameters) * (run is runs[-1])) for run in runs]
        self.parameters = [parameter for run in runs for parameter in run]
        self.number_of = {p: number for number, run in enumerate(runs) for p in run}
        # Held, so that each forward uses these same nodes.
        with torch.enable_grad():
            self.nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in self.parameters]


class Round:
    """One backward. Every rank sends every bucket, in order, whatever its graph holds.

    Each `.grad` keeps this rank's own sum until the end. So a gradient that grows after its
    bucket has left, as under a reentrant checkpoint, only costs sending the bucket again.
    """

    def __init__(self, buckets: Buckets, groups: Groups, find_unused: bool) -> None:
        self._buckets = buckets
        self._groups = groups
        self._awaited = [set(bucket.parameters) for bucket in buckets.all]
        self._sent = 0
        self._late: set[nn.Parameter] = set()
        if find_unused and engine.is_plain_backward():
            for parameter, node in zip(buckets.parameters, buckets.nodes, strict=True):
                if not engine.will_run(node):
                    self._awaited[buckets.number_of[parameter]].discard(parameter)

    def arrived(self, parameter: nn.Parameter) -> None:
        number = self._buckets.number_of[parameter]
        if number < self._sent:
            self._late.add(parameter)
        self._awaited[number].discard(parameter)
        buckets = self._buckets.all
        while self._sent < len(buckets) - 1 and not self._awaited[self._sent]:
            with torch.no_grad():
                buckets[self._sent].send(self._groups)
            self._sent += 1

    def finish(self, sparse: set[torch.Tensor]) -> list[nn.Parameter]:
        """Sets the gradients. Returns the parameters for which some rank had none."""
        buckets, parameters = self._buckets.all, self._buckets.parameters
        votes = [(p.grad is not None, p.grad is None, p in self._late) for p in parameters]
        buckets[-1].spare.copy_(torch.tensor(votes).view(-1))
        for bucket in buckets[self._sent :]:
            bucket.send(self._groups)
        for bucket in buckets:
            bucket.wait()
        used, missed, late = (
            [parameter for parameter, vote in zip(parameters, column, strict=True) if vote]
            for column in buckets[-1].spare.view(-1, 3).t().tolist()
        )
        for number in sorted({self._buckets.number_of[parameter] for parameter in late}):
            buckets[number].send(self._groups)
            buckets[number].wait()
        means = {p: v for b in buckets for p, v in zip(b.parameters, b.views, strict=True)}
        for parameter in used:
            mean = means[parameter]
            if parameter in sparse:
                parameter.grad = mean.to_sparse(1)
            elif parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter).copy_(mean)
            else:
                parameter.grad.copy_(mean)
        return missed
