"""DDP's all-reduce, in buckets that leave while backward is still running."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .. import _collectives
from . import engine
from .groups import Groups, assert_on_device, batches, is_free_to_read

_LATE = (
    "a gradient grew after DDP had sent it, under a reentrant checkpoint that earlier steps did "
    "not have. Pass use_reentrant=False to the checkpoint."
)


class Sent(NamedTuple):
    data: torch.Tensor  # is summed in place
    pending: _collectives.Pending


class Bucket:
    """Parameters whose gradients travel together."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self._size = sum(parameter.numel() for parameter in parameters)

    def send(self, groups: Groups, votes: torch.Tensor | None = None) -> Sent:
        """Starts to average the gradients, with the votes after them, in a new tensor."""
        grads = [
            p.new_zeros(p.numel())
            if (grad := p.grad) is None
            else grad.to_dense()
            if grad.is_sparse
            else grad
            for p in self.parameters
        ]
        # With the votes or without, a copy: flattening a lone tensor would return a view of it.
        data = _flatten_dense_tensors([*grads, grads[0].new_empty(0) if votes is None else votes])
        data[: self._size].div_(groups.size)
        if groups.replicate is None:
            return Sent(data, _collectives.Pending((), lambda: data))
        return Sent(data, _collectives.all_reduce(data, groups.replicate))

    def means(self, data: torch.Tensor) -> list[tuple[nn.Parameter, torch.Tensor]]:
        views = _unflatten_dense_tensors(data, self.parameters)
        return list(zip(self.parameters, views, strict=True))


class Buckets:
    """The trainable parameters, last first, as backward usually comes to them."""

    def __init__(self, parameters: Sequence[nn.Parameter], limit: float) -> None:
        runs = batches(reversed(parameters), limit)
        self.all = [Bucket(run) for run in runs]
        self.parameters = [parameter for run in runs for parameter in run]
        self.number_of = {p: number for number, run in enumerate(runs) for p in run}
        # Those whose gradient has come twice, or unforeseen, as under a reentrant checkpoint.
        self.irregular: set[nn.Parameter] = set()
        self.known_graphs = {0}  # digests of those that a round has shown the irregular ones of
        # Held, so that each forward uses these same nodes.
        with torch.enable_grad():
            self.nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in self.parameters]


class Round:
    """One backward. Every rank sends every bucket, in order, whatever its graph holds.

    When to send one is each rank's own choice. It keeps all until the end while it meets a graph
    for the first time, and after that only those whose gradients may still grow.
    """

    def __init__(self, buckets: Buckets, groups: Groups, find_unused: bool, graph: int) -> None:
        self._buckets = buckets
        self._groups = groups
        self._graph = graph
        self._tracks = len(buckets.all) > 1  # else nothing leaves before the end
        self._awaited = [set(bucket.parameters) for bucket in buckets.all]
        self._sent: list[Sent] = []
        self._late: set[nn.Parameter] = set()
        # A `.grad` from before this backward keeps its memory, which others may share.
        self._copied: set[torch.Tensor] = {p for p in buckets.parameters if p.grad is not None}
        last = len(buckets.all) - 1  # it carries the votes
        held = [buckets.number_of[parameter] for parameter in buckets.irregular]
        self._first_held = min([last, *held]) if graph in buckets.known_graphs else 0
        if find_unused and engine.is_plain_backward():
            for parameter, node in zip(buckets.parameters, buckets.nodes, strict=True):
                if not engine.will_run(node):
                    self._awaited[buckets.number_of[parameter]].discard(parameter)

    def arrived(self, parameter: nn.Parameter) -> None:
        if not self._tracks:
            return
        number, sent = self._buckets.number_of[parameter], self._sent
        try:
            self._awaited[number].remove(parameter)
        except KeyError:
            self._buckets.irregular.add(parameter)
            if number < len(sent):
                self._late.add(parameter)
        while len(sent) < self._first_held and not self._awaited[len(sent)]:
            with torch.no_grad():
                sent.append(self._buckets.all[len(sent)].send(self._groups))

    def finish(self, sparse: set[torch.Tensor]) -> list[nn.Parameter]:
        """Sets the gradients. Returns the parameters for which some rank is known to have none."""
        buckets, parameters = self._buckets.all, self._buckets.parameters
        self._buckets.known_graphs.add(self._graph)
        self._copied.update(sparse)
        has_grad = [parameter.grad is not None for parameter in parameters]
        ordinary = all(has_grad) and not self._late
        self._sent += [bucket.send(self._groups) for bucket in buckets[len(self._sent) : -1]]
        self._sent.append(buckets[-1].send(self._groups, self._votes(has_grad, ordinary)))
        # While the sums are under way. The last bucket is never sent again, so needs no own sums.
        means = [bucket.means(sent.data) for bucket, sent in zip(buckets, self._sent, strict=True)]
        means[-1] = [pair for pair in means[-1] if not self._share(*pair)]
        for sent in self._sent:
            sent.pending.wait()
        votes = self._sent[-1].data[-3 * len(parameters) :].view(3, -1)
        if is_free_to_read(votes) or not ordinary:
            used, missed, late = (list(compress(parameters, row)) for row in votes.tolist())
        else:
            used, missed, late = parameters, [], []
            assert_on_device((votes[2] == 0).all(), _LATE)
        if late and not is_free_to_read(votes):
            raise RuntimeError(_LATE)  # the ranks that did not read the votes will send no more
        # Each `.grad` still has this rank's own sum, so a bucket can be sent again.
        for number in sorted({self._buckets.number_of[parameter] for parameter in late}):
            means[number] = buckets[number].means(buckets[number].send(self._groups).pending.wait())
        unused = set(parameters).difference(used) if len(used) < len(parameters) else ()
        for parameter, mean in chain.from_iterable(means):
            if parameter not in unused and not self._share(parameter, mean):
                _copy_grad(parameter, mean, parameter in sparse)
        return missed

    def _share(self, parameter: nn.Parameter, mean: torch.Tensor) -> bool:
        """Points a gradient that this backward made at the mean's memory, if that can be done."""
        grad = parameter.grad
        if grad is None or parameter in self._copied or grad.is_sparse:
            return False
        if not (mean.numel() and grad.is_contiguous()):
            return False
        grad.data = mean
        return True

    def _votes(self, has_grad: list[bool], ordinary: bool) -> torch.Tensor:
        """For each parameter, whether this rank used it, missed it, and got it too late."""
        parameters = self._buckets.parameters
        votes: torch.Tensor = parameters[-1].new_zeros(3, len(parameters))
        if ordinary:
            votes[0].fill_(1)
        else:
            rows = has_grad, [not has for has in has_grad], [p in self._late for p in parameters]
            votes.copy_(torch.tensor(rows, device="cpu"), non_blocking=True)
        return votes


def _copy_grad(parameter: nn.Parameter, mean: torch.Tensor, sparse: bool) -> None:
    mean = mean.view(parameter.shape)  # unflattening loses an empty tensor's shape
    if sparse:
        parameter.grad = mean.to_sparse(1)
    elif parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter).copy_(mean)
    else:
        parameter.grad.copy_(mean)
