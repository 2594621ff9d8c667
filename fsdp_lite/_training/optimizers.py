"""Checks each optimizer step: that the optimizer can work on shards, and that its state is ours."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from .flat import Flat, home_of
from .guards import require_reduced, unguarded
from .shard_tensor import ShardTensor, plain_class
from .tags import OptimizerStep

# In a saved parameter group: which shards its state is for.
STAMP = "fsdp_lite_shards"
# State of torch's optimizers that is one number per parameter, not per element.
SCALARS = ("step", "mu_product", "eta", "mu")
# Shards refuse these optimizers' arithmetic, but cannot see into a fused kernel.
_WHOLE_TENSOR_OPTIMIZERS = {
    "adafactor",
    "lamb",
    "larc",
    "lars",
    "lbfgs",
    "muon",
    "novograd",
    "shampoo",
    "zeroredundancyoptimizer",
}

# For each optimizer that has our hooks: whether it has been checked since it last loaded a state.
_checked: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
_unmarked: list[tuple[torch.Tensor, type[torch.Tensor]]] = []


@functools.cache
def guard_optimizers() -> None:
    torch_optimizer.register_optimizer_step_pre_hook(_begin_step)
    torch_optimizer.register_optimizer_step_post_hook(_end_step)
    # As DTensor does, or optimizers would not choose their batched kernels on a GPU.
    torch_optimizer._foreach_supported_types.append(ShardTensor)


def _begin_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_begin_step)(optimizer, args, kwargs)
        return
    recover()
    groups = optimizer.param_groups
    shards = [p for group in groups for p in group["params"] if isinstance(p, ShardTensor)]
    stamped = any(STAMP in group for group in groups)
    if not (shards or stamped):
        return
    with unguarded():
        if stamped or not _checked.get(optimizer):
            _check(optimizer)
        grads = [grad for shard in shards if (grad := shard.grad) is not None]
    if _runs_only_torchs_code(optimizer, (*args[1:], *kwargs.values())):
        # They are elementwise, and checking each operation would double the time of a small step.
        for grad in grads:
            require_reduced(grad)
        for tensor in itertools.chain(shards, grads):
            _unmarked.append((tensor, type(tensor)))
            tensor.__class__ = plain_class(type(tensor))
    elif not (_is_torchs(optimizer) or getattr(optimizer, "supports_flat_params", False)):
        OptimizerStep.watched = type(optimizer).__name__


def _end_step(*_: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_end_step)()
        return
    OptimizerStep.watched = None
    recover()


def recover() -> None:
    """Guards the shards again. Each forward calls it, as no hook runs after a step that raised."""
    while _unmarked:
        tensor, cls = _unmarked.pop()
        tensor.__class__ = cls


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _runs_only_torchs_code(optimizer: Optimizer, arguments: tuple[Any, ...]) -> bool:
    return (
        _is_torchs(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and all(argument is None for argument in arguments)  # no closure
    )


def needs_whole_tensors(cls: type) -> bool:
    """Goes by the words of the class's name and its bases', as in FusedLAMB or AdaFactor."""
    for base in cls.mro():
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", base.__name__)
        for start, stop in itertools.combinations(range(len(words) + 1), 2):
            if "".join(words[start:stop]).lower() in _WHOLE_TENSOR_OPTIMIZERS:
                return True
    return False


def _sharded(group: dict[str, Any]) -> Iterator[tuple[nn.Parameter, Flat, int]]:
    for parameter in group["params"]:
        if (home := home_of(parameter)) and home[0].sharded:
            yield parameter, *home


def _check(optimizer: Optimizer) -> None:
    """Runs before the first step, and before the first after each load."""
    flats = [flat for group in optimizer.param_groups for _, flat, _ in _sharded(group)]
    knows_shards = getattr(optimizer, "supports_flat_params", False)
    if flats and not knows_shards and needs_whole_tensors(type(optimizer)):
        raise RuntimeError(
            f"{type(optimizer).__name__} needs whole parameters, and FSDP gives it shards. "
            "Use an elementwise optimizer (SGD, Adam, AdamW, ...), or NO_SHARD. If it does "
            "all-reduce what it needs, give it the attribute `supports_flat_params = True`."
        )
    if flats and any(STAMP in group for group in optimizer.param_groups):
        # The rank that saved the state must stop too, or it would wait for the others.
        device = flats[0].chunk.device
        foreign = torch.full((1,), int(_foreign_stamp(optimizer) is not None), device=device)
        for groups in dict.fromkeys(flat.groups for flat in flats):
            groups.all_reduce(foreign, dist.ReduceOp.MAX)
        if foreign.item() and _foreign_stamp(optimizer) is None:
            raise RuntimeError(_not_ours("on another rank is for shards that it does not hold"))
    adopt_state(optimizer)
    follow_state(optimizer)
    _checked[optimizer] = True


def follow_state(optimizer: Optimizer) -> None:
    """From now on, what the optimizer saves is stamped, and what it loads is checked."""
    if optimizer not in _checked:
        _checked[optimizer] = False
        optimizer.register_state_dict_post_hook(_stamp_state)
        optimizer.register_load_state_dict_post_hook(_note_load)


def _note_load(optimizer: Optimizer) -> None:
    _checked[optimizer] = False


def adopt_state(optimizer: Optimizer) -> None:
    """Refuses the state of other shards, and cuts that of whole parameters to this rank's."""
    if stamps := _foreign_stamp(optimizer):
        raise RuntimeError(_not_ours("is for {}, but this rank holds {}".format(*stamps)))
    for group in optimizer.param_groups:
        group.pop(STAMP, None)
        for parameter, flat, index in _sharded(group):
            state = optimizer.state.get(parameter, {})
            for field, value in state.items():
                if not isinstance(value, torch.Tensor) or field in SCALARS:
                    continue
                if value.shape == flat.places[index].shape != parameter.shape:
                    state[field] = flat.cut(value, index).clone()
                elif value.shape == (parameter.numel(),):
                    state[field] = value.view(parameter.shape)


def _not_ours(problem: str) -> str:
    return (
        f"the optimizer state that was loaded {problem}. Under FSDP, optimizer.state_dict() has "
        "only one rank's shards. Use save_checkpoint() and load_checkpoint(), or let each rank "
        "save and load a file of its own."
    )


def _foreign_stamp(optimizer: Optimizer) -> tuple[str, str] | None:
    for group in optimizer.param_groups:
        if STAMP in group and group[STAMP] != _stamp(group):
            return group[STAMP], _stamp(group)
    return None


def _stamp(group: dict[str, Any]) -> str:
    cuts = [flat.cuts[index] for _, flat, index in _sharded(group)]
    if not cuts:
        return "whole parameters"
    digest = zlib.crc32(repr([cut.key for cut in cuts]).encode())
    groups = cuts[0].groups
    return f"shard {groups.shard_index} of {groups.shard_count} (layout {digest:08x})"


def _stamp_state(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """In the groups, because torch carries those into whichever optimizer loads the state."""
    with unguarded():
        for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=False):
            states = (optimizer.state.get(parameter, {}) for parameter, _, _ in _sharded(group))
            values = (value for state in states for value in state.values())
            if any(isinstance(value, torch.Tensor) and value.dim() for value in values):
                saved.setdefault(STAMP, _stamp(group))
