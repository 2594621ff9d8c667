"""The model that trains in one process."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import batches, exchange
from .compare import dense, largest
from .wrappers import Tensors, has_values

LossFn = Callable[[Any, Any], torch.Tensor]


def backward(loss_fn: LossFn, model: nn.Module, batch: Any, scale: float = 1) -> torch.Tensor:
    """Runs the forward and the backward pass, and returns the loss."""
    loss: object = loss_fn(model, batch)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(
            f"loss_fn must return a tensor of one element, the mean over the samples; got {got}."
        )
    (loss if scale == 1 else loss * scale).backward()
    return loss.detach().reshape(())


@dataclass(frozen=True)
class SlicedStep:
    """A step done again in one process, on each slice in turn."""

    losses: list[list[float]]  # by batch, then by slice
    gradients: dict[str, torch.Tensor]  # the mean over the slices
    sizes: dict[str, float]  # the largest element that any slice contributed
    buffers: list[dict[str, torch.Tensor]]  # as each slice left them


class _Snapshot:
    """What a forward may change in a model: attributes such as counters, and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (module, dict(vars(module)), dict(module.named_buffers(recurse=False)))
            for module in model.modules()
        ]
        self._values = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]

    def restore(self) -> None:
        for module, attributes, buffers in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        for buffer, value in self._values:
            buffer.detach().copy_(value)


class Reference:
    """A copy of rank 0's model."""

    def __init__(self, model: nn.Module, loss_fn: LossFn, own_slice: int) -> None:
        self.model = copy.deepcopy(model)
        self.parameters = dict(self.model.named_parameters())
        self.drew_random_numbers = False
        # The parameters in the order that the last backward pass finished their gradients.
        self.backward_order: list[str] = []
        self.written_buffers: set[str] = set()  # in any `run`, even if with the value that they had
        self.loss_fn = loss_fn
        self._own_slice = own_slice
        self._before_step: _Snapshot | None = None
        differed = []
        for name, tensor in [*self.parameters.items(), *self.model.named_buffers()]:
            value = exchange.from_rank(tensor)
            if not torch.equal(dense(value), dense(tensor)):
                differed.append(name)
            tensor.detach().copy_(value)
        # The parameters and buffers that the ranks were given different values of.
        self.unequal_at_start = [name for names in exchange.gather(differed) for name in names]

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns the parameters' own values, not copies."""
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def gradients(self) -> Tensors:
        """Returns the parameters' own gradients, not copies."""
        return {name: parameter.grad for name, parameter in self.parameters.items()}

    def buffers(self) -> dict[str, torch.Tensor]:
        """Returns dense copies of the buffers."""
        named = self.model.named_buffers(remove_duplicate=False)
        return {name: b.detach().to_dense().clone() for name, b in named if has_values(b)}

    def run(self, group: list[Any]) -> list[torch.Tensor]:
        """Accumulates the gradients of one step's batches, and returns their losses."""
        self._before_step = _Snapshot(self.model)
        before = self._generators()
        versions = {buffer: buffer._version for buffer in self.model.buffers()}
        finished: dict[str, None] = {}

        def note(name: str, parameter: torch.Tensor) -> None:
            finished[name] = finished.pop(name, None)  # moves it to the end

        with contextlib.ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                if parameter.requires_grad:
                    hook = functools.partial(note, name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            losses = [backward(self.loss_fn, self.model, batches.cut(batch)) for batch in group]
        self.backward_order = list(finished)
        for name, buffer in self.model.named_buffers(remove_duplicate=False):
            if versions.get(buffer) != buffer._version:
                self.written_buffers.add(name)
        self.drew_random_numbers = not all(map(torch.equal, before, self._generators()))
        return losses

    def rerun(self, group: list[Any], slices: int, scale: float = 1) -> SlicedStep:
        """Repeats the last `run` slice by slice, and leaves no trace in the model.

        The loss is multiplied by `scale` and the gradients divided, which changes only rounding.
        """
        assert self._before_step is not None
        after_step, kept = _Snapshot(self.model), self.gradients()
        result = SlicedStep([[0.0] * slices for _ in group], {}, {}, [{} for _ in range(slices)])
        for turn in range(slices):
            # The ranks are at different slices, so a loss that counts tokens over all is right.
            index = (self._own_slice + turn) % slices
            self._before_step.restore()
            self.model.zero_grad(set_to_none=True)
            for losses, batch in zip(result.losses, group, strict=True):
                part = batches.cut(batch, index, slices)
                losses[index] = float(backward(self.loss_fn, self.model, part, scale))
            result.buffers[index] = self.buffers()
            for name, gradient in self.gradients().items():
                if gradient is not None:
                    share = dense(gradient) / (slices * scale)
                    result.sizes[name] = max(result.sizes.get(name, 0.0), largest(share))
                    result.gradients[name] = share + result.gradients.get(name, 0.0)
        after_step.restore()
        for name, parameter in self.parameters.items():
            parameter.grad = kept[name]
        return result

    def adopt_gradients(self, verified: Tensors) -> None:
        """Takes the wrapped model's gradients, once they are known to agree.

        Adam makes a full-sized update of mere rounding, so both must step from the same bits.
        """
        for name, parameter in self.parameters.items():
            value, own = verified.get(name), parameter.grad
            if value is None or own is None:
                continue
            if own.is_sparse and value.is_sparse:
                parameter.grad = value.to(own)
            elif own.is_sparse:
                parameter.grad = value.to(own.device, own.dtype).to_sparse(own.sparse_dim())
            else:
                own.copy_(dense(value))

    def adopt_weights(self, verified: Tensors) -> None:
        """Takes the wrapped model's weights, so that rounding does not build up over the steps."""
        for name, parameter in self.parameters.items():
            if (value := verified.get(name)) is not None:
                parameter.detach().copy_(value)

    def _generators(self) -> list[torch.Tensor]:
        gpus = {p.device: None for p in self.parameters.values() if p.is_cuda}
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
