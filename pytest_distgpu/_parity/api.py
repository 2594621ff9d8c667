"""assert_parity, and the checks of its arguments."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from . import batches as batching
from . import exchange, layout, wrappers
from .comparator import Comparator
from .data_parallel import resolve
from .determinism import exact_kernels
from .parallel_run import ParallelRun
from .reference import Reference, backward
from .training import Trainer

__tracebackhide__ = True

# An endless iterator would otherwise fill the memory before the first step.
_MOST_BATCHES = 10_000


def assert_parity(
    model: nn.Module,
    parallelize: Callable[[Any], nn.Module],
    batches: Iterable[Any],
    loss_fn: Callable[[Any, Any], torch.Tensor],
    *,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
    accumulate: int = 1,
    max_norm: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    data_parallel: bool | dist.ProcessGroup | DeviceMesh = True,
    forward_backward: Callable[[Any, Any], torch.Tensor | float | None] | None = None,
) -> None:
    """Asserts that parallel training equals training in one process. Call it on every rank.

    Trains a copy of rank 0's `model` on whole batches, and `parallelize(copy)` on this rank's
    slice of each. The loss and every gradient, weight and buffer are compared at each step. On
    GPUs, TF32 and nondeterministic kernels are off meanwhile.

    Args:
        model: The plain model, which is left unchanged.
        parallelize: Takes a copy of the model, and returns the module that this rank trains. It
            may cut, reorder, rename or drop parameters. It is then called several times, to find
            out how, and the result of the last call trains.
        batches: Tensors, or containers of tensors, with samples along dim 0. Rank 0's are used.
        loss_fn: `loss_fn(model, batch)` returns the mean loss over the batch's samples.
        optimizer: `optimizer(params)` builds one. The default is SGD with `lr=0.01`.
        accumulate: Batches per step. All but the last of a step run under the module's `no_sync`.
        max_norm: Clips the gradients to this 2-norm before each step, and compares that too. The
            module's own `clip_grad_norm_` is used, if it has one. It is also called with lower
            limits, so that it always clips, and on made-up gradients.
        rtol: Relative to the loss, to a gradient's largest element, or to a weight's largest
            change in the step. The default follows the dtype: 5e-5 for float32.
        atol: Added to that. By default only rounding that one process also shows is added.
        data_parallel: The ranks over which a batch is split: all (`True`), none (`False`), or
            this rank's `ProcessGroup` or 1-D `DeviceMesh`.
        forward_backward: `forward_backward(module, batch)` runs both passes of the parallel module
            on this rank's slice, and any gradient sync of its own. It returns the mean loss, or
            `None` on a rank that has none. The default is `loss_fn` and `backward()`.

    Raises:
        ParityError: On every rank, naming the first step that differs, the parameter or module
            nearest to the fault, and the ranks.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "assert_parity needs an open default process group. Give the test the with_comms "
            "fixture, or call torch.distributed.init_process_group() first."
        )
    _check_model(model)
    if optimizer is None:
        optimizer = functools.partial(torch.optim.SGD, lr=0.01)
    _check_callable("parallelize", parallelize, "lambda model: DDP(model)")
    _check_callable("optimizer", optimizer, "lambda params: torch.optim.Adam(params)")
    if forward_backward is not None:
        _check_callable("forward_backward", forward_backward, "lambda module, batch: loss")
    if not callable(loss_fn) or type(loss_fn).__module__ == nn.MSELoss.__module__:
        raise TypeError(
            f"loss_fn must be a function of the model and a batch, not {type(loss_fn).__name__}: "
            "lambda model, batch: F.mse_loss(model(batch[0]), batch[1])"
        )
    if not isinstance(accumulate, numbers.Integral) or accumulate < 1:
        raise ValueError(f"accumulate must be an integer of at least 1, not {accumulate!r}.")
    for name, value in (("max_norm", max_norm), ("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
            raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    data = list(itertools.islice(batches, _MOST_BATCHES + 1))
    if len(data) > _MOST_BATCHES:
        raise ValueError(
            f"batches has more than {_MOST_BATCHES} items. Take a few with itertools.islice."
        )
    _check_ranks_agree(model, data, f"{accumulate=}, {max_norm=}, {rtol=}, {atol=}")
    split = resolve(data_parallel)
    batching.check(data, split.slices, accumulate)
    batching.require_varied(data, split.slices)

    is_data_parallel_only = data_parallel is True and forward_backward is None
    with torch.enable_grad(), contextlib.ExitStack() as settings:
        reference = Reference(model, loss_fn, split.own_slice)
        wrapped, found, weights = layout.wrap(
            model, parallelize, reference.weights(), is_data_parallel_only=is_data_parallel_only
        )
        if any(p.is_cuda for module in (model, wrapped.module) for p in module.parameters()):
            settings.enter_context(exact_kernels())
        both_passes = forward_backward or functools.partial(backward, loss_fn)
        is_custom = forward_backward is not None
        run = ParallelRun(wrapped, found, split, both_passes, is_custom, is_data_parallel_only)
        trainer = Trainer(Comparator(model, rtol, atol), reference, run, optimizer)
        trainer.reject_optimizer_of(model)
        trainer.check_start(weights)
        del weights  # a copy of the model
        for start in range(0, len(data), accumulate):
            group = [batching.of_rank_zero(batch) for batch in data[start : start + accumulate]]
            trainer.step(group, max_norm)


def _check_callable(name: str, value: object, example: str) -> None:
    if not callable(value) or isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}: {example}")


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if wrappers.is_parallel(model):
        raise ValueError("model is already wrapped. Pass the plain one: parallelize wraps a copy.")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"The parameter {name!r} has no values yet. Build the model on a real device, "
                "and run a lazy one once."
            )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model has no parameter that requires grad, so there is nothing to train.")


def _check_ranks_agree(model: nn.Module, data: list[Any], options: str) -> None:
    """Raises on every rank, unless all were given like arguments. Collective."""
    outlines = {"the options": options, "the number of batches": str(len(data))}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        outlines[f"the model's {name!r}"] = batching.outline(tensor)
    for index, batch in enumerate(data):
        outlines[f"batches[{index}]"] = batching.outline(batch)
    first, *others = exchange.gather(outlines)
    for rank, other in enumerate(others, 1):
        for key in {**first, **other}:
            if first.get(key) != other.get(key):
                raise ValueError(
                    f"The ranks disagree on {key}: {first.get(key)} on rank 0, {other.get(key)} "
                    f"on rank {rank}. Give every rank the same arguments, with whole batches."
                )
