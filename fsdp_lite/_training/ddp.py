"""The DDP wrapper."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import checks, engine, order
from .buckets import Buckets, Round
from .groups import choose_groups
from .guards import NOT_REDUCED
from .optimizers import step_checks, watch_optimizers
from .options import ShardingStrategy
from .outsiders import note_wrapped
from .slots import flats_of
from .structures import modules_in, on_backward

_accumulating: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


class DistributedDataParallel(nn.Module):
    """Keeps a whole copy of a module on each rank, and averages the gradients during backward.

    Every rank starts from the first rank's parameters and buffers. Forward never communicates.

    Args:
        process_group: The ranks; by default all.
        find_unused_parameters: Allows a parameter to get no gradient on some or all ranks.
        broadcast_buffers: Copies the first rank's buffers to the others after each reduction.
        bucket_cap_mb: A bucket of gradients is closed once it has this many MiB.
    """

    def __init__(
        self,
        module: nn.Module,
        process_group: dist.ProcessGroup | None = None,
        *,
        find_unused_parameters: bool = False,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 8,
    ) -> None:
        super().__init__()
        checks.require_module(module)
        if flats_of(module.modules()):
            raise ValueError("this model has FSDP units. Wrap it in FSDP as well, not in DDP.")
        if not bucket_cap_mb > 0:
            raise ValueError(f"bucket_cap_mb must be positive, not {bucket_cap_mb!r}")
        tensors = [*module.named_parameters(), *module.named_buffers()]
        checks.require_ordinary(tensors)
        for name, tensor in tensors:
            if tensor.is_meta:
                raise ValueError(f"{name!r} is on the meta device. Give it values before wrapping.")
        self._groups = choose_groups(process_group, ShardingStrategy.NO_SHARD)
        if not list(module.parameters()):
            raise ValueError("the module has no parameters, so it needs no DDP")
        options = [f"bucket_cap_mb={float(bucket_cap_mb)}", f"{broadcast_buffers=}"]
        self._groups.require_same(options + checks.describe(tensors), tensors[0][1].device)
        self._groups.broadcast(tensor for _, tensor in tensors)
        order.join(self._groups, tensors[0][1].device)
        for parameter in module.parameters():
            note_wrapped(parameter, self._groups)
        watch_optimizers()

        self.module = module
        self.training = module.training
        self._find_unused = find_unused_parameters
        self._broadcast_buffers = broadcast_buffers
        self._bucket_bytes = bucket_cap_mb * 2**20
        self._syncs = True
        self._unreduced: set[torch.Tensor] = set()  # got a gradient under no_sync()
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        self._round: engine.PerBackward[Round] = engine.PerBackward()
        self._graph = 0  # a digest of the sizes of the graphs made since the last backward
        self._hooks: list[RemovableHandle] = []
        self._buffer_dicts: list[dict[str, Any]] = []  # of the modules, as of the last forward
        self._trainable: list[object] | None = None
        self._follow_parameters()
        weakref.finalize(self, _remove, self._hooks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        if not engine.in_backward():
            self._round.clear()
            self._follow_parameters()
        first_node = engine.next_node_number()
        output = self.module(*args, **kwargs)
        if not engine.in_backward():
            self._graph = hash((self._graph, engine.next_node_number() - first_node))
        if not self._trainable:
            return output
        return on_backward(output, self._output_reached, first_node, self.module.training)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside add to this rank's gradients, and send nothing.

        The next backward outside averages the sum.
        """
        _accumulating.add(self)
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("cannot copy or pickle a DDP wrapper. Copy or save its `.module`.")

    def _follow_parameters(self) -> None:
        """Makes the buckets, again if parameters have been frozen, thawed, cast or moved."""
        modules = modules_in(self.module)
        self._buffer_dicts[:] = [module._buffers for module in modules]
        trainable: list[object] = [
            (id(p), p.dtype, p.device)
            for module in modules
            for p in module._parameters.values()
            if p is not None and p.requires_grad
        ]
        if trainable == self._trainable:
            return
        for name, parameter in self.module.named_parameters():
            if parameter not in self._names:
                raise RuntimeError(
                    f"{name!r} was added or replaced after DDP wrapped the model, so the ranks "
                    "may have different values for it. Wrap `model.module` again."
                )
        self._trainable = trainable
        parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._buckets = Buckets(parameters, self._bucket_bytes)
        tables = (m for m in self.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {table.weight for table in tables if table.sparse}
        # Weakly: a wrapper that has been dropped must stop reducing its module's gradients.
        reference = weakref.ref(self)

        def hook(parameter: Any) -> None:
            if (wrapper := reference()) is not None:
                wrapper._gradient_arrived(parameter)

        _remove(self._hooks)
        self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in parameters]

    def _output_reached(self) -> None:
        if self._syncs and engine.is_plain_backward():
            self._current_round()

    def _gradient_arrived(self, parameter: nn.Parameter) -> None:
        if self._syncs:
            (self._round.get() or self._current_round()).arrived(parameter)
        else:
            self._unreduced.add(parameter)
            self._graph = 0

    def _current_round(self) -> Round:
        round_ = self._round.get()
        if round_ is None:
            graph, self._graph = self._graph, 0
            round_ = Round(self._buckets, self._groups, self._find_unused, graph)
            self._round.begin(round_, self._finish)
        return round_

    def _finish(self, round_: Round) -> None:
        missed = round_.finish(self._sparse)
        self._unreduced.clear()
        if self._broadcast_buffers and any(self._buffer_dicts):
            self._groups.broadcast(self.module.buffers())
        missed = [parameter for parameter in reversed(missed) if parameter.requires_grad]
        if missed and not self._find_unused and engine.is_plain_backward():
            names = ", ".join(repr(self._names[parameter]) for parameter in missed[:8])
            more = f" and {len(missed) - 8} more" if len(missed) > 8 else ""
            raise RuntimeError(
                f"{names}{more} got no gradient on at least one rank. If that is intended, pass "
                "find_unused_parameters=True to DDP."
            )


DDP = DistributedDataParallel


def _require_reduced(optimizer: torch.optim.Optimizer) -> None:
    """A step on each rank's own gradients would part the replicas for good."""
    for unreduced in [wrapper._unreduced for wrapper in _accumulating if wrapper._unreduced]:
        for group in optimizer.param_groups:
            for p in unreduced.intersection(group["params"]):
                if p.grad is not None and p.grad.to_dense().any():  # else zero_grad() dropped it
                    raise RuntimeError(NOT_REDUCED)


step_checks.append(_require_reduced)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
