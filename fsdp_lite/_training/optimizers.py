"""Checks each optimizer step: that the optimizer can work on shards, and that its state is ours."""

from __future__ import annotations

import enum
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from . import watch
from .guards import plain, require_reduced, unguarded
from .shard_tensor import ShardTensor, plain_class
from .stamps import STAMP, adopt_state, is_torchs, stamp_state
from .tags import LocalNumber

# Shards refuse these optimizers' arithmetic, but cannot see into a fused kernel.
_NEED_MATRICES = {"adafactor", "muon", "shampoo", "zeroredundancyoptimizer"}
_NEED_NORMS = {"lamb", "larc", "lars", "lbfgs", "novograd"}

# For each optimizer that has our hooks: whether it has been checked since it last loaded a state.
_checked: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
# Those with Need.NORMS that were seen to all-reduce a sum.
_proven: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_unmarked: list[tuple[torch.Tensor, type[torch.Tensor]]] = []


class Need(enum.Enum):
    NOTHING = enum.auto()
    NORMS = enum.auto()  # a variant such as ShardedLAMB, which may all-reduce them
    WHOLE_TENSORS = enum.auto()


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
    watch.steps[:] = watch.running()
    groups = optimizer.param_groups
    shards = [p for group in groups for p in group["params"] if isinstance(p, ShardTensor)]
    stamped = any(STAMP in group for group in groups)
    if not (shards or stamped):
        return
    if shards and not getattr(optimizer, "supports_shards", False):
        _watch(optimizer, shards, sys._getframe(1))
    if stamped or not _checked.get(optimizer):
        adopt_state(optimizer)
        follow_state(optimizer)
        _checked[optimizer] = True
    if _runs_only_torchs_code(optimizer, (*args[1:], *kwargs.values())):
        # They are elementwise, and checking each operation would double the time of a small step.
        with unguarded():
            grads = [grad for shard in shards if (grad := shard.grad) is not None]
        for grad in grads:
            require_reduced(grad)
        for tensor in itertools.chain(shards, grads):
            _unmarked.append((tensor, type(tensor)))
            tensor.__class__ = plain_class(type(tensor))


def _watch(optimizer: Optimizer, shards: Sequence[torch.Tensor], frame: FrameType) -> None:
    """One that needs norms has its first step to show that it all-reduces them."""
    need = named_need(optimizer)
    if need is Need.WHOLE_TENSORS:
        raise _needs_whole_tensors(optimizer)
    if is_torchs(optimizer):
        return
    is_nested = any(step.optimizer is optimizer for step in watch.steps)
    on_trial = need is Need.NORMS and not is_nested and optimizer not in _proven
    before = [(shard, plain(shard).to("cpu", copy=True)) for shard in shards] if on_trial else []
    watch.steps.append(watch.WatchedStep(optimizer, frame, before))


def _end_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_end_step)(optimizer)
        return
    recover()
    for group in optimizer.param_groups:
        group.pop(STAMP, None)  # only now, since an optimizer inside this one may share the groups
    if not (watch.steps and watch.steps[-1].optimizer is optimizer):
        return
    step = watch.steps.pop()
    if step.first_sum:
        _store_plain_numbers(optimizer)
    if not any(shard.grad is not None for shard, _ in step.before):
        return
    if step.completed_a_sum():
        _proven.add(optimizer)
        return
    for shard, values in step.before:
        plain(shard).copy_(values)
    raise _needs_whole_tensors(optimizer)


def _store_plain_numbers(optimizer: Optimizer) -> None:
    """`torch.load()` would refuse a state dict with a LocalNumber."""
    for holder in (*optimizer.param_groups, *getattr(optimizer, "state", {}).values()):
        if isinstance(holder, dict):
            holder.update({k: float(v) for k, v in holder.items() if isinstance(v, LocalNumber)})


def recover() -> None:
    """Guards the shards again. Each forward calls it, as no hook runs after a step that raised."""
    while _unmarked:
        tensor, cls = _unmarked.pop()
        tensor.__class__ = cls


def _runs_only_torchs_code(optimizer: Optimizer, arguments: tuple[Any, ...]) -> bool:
    return (
        is_torchs(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and all(argument is None for argument in arguments)  # no closure
    )


def named_need(optimizer: object) -> Need:
    """Goes by the names of its class and the bases, and their words: FusedLAMB, AdaFactor."""
    return _need(tuple(base.__name__ for base in type(optimizer).mro()))


@functools.cache
def _need(names: tuple[str, ...]) -> Need:
    runs = set()
    for name in names:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        for start, stop in itertools.combinations(range(len(words) + 1), 2):
            runs.add("".join(words[start:stop]).lower())
    if runs & _NEED_MATRICES or _NEED_NORMS.intersection(map(str.lower, names)):
        return Need.WHOLE_TENSORS
    return Need.NORMS if runs & _NEED_NORMS else Need.NOTHING


def _needs_whole_tensors(optimizer: Optimizer) -> RuntimeError:
    return RuntimeError(
        f"{type(optimizer).__name__} needs whole parameters, and FSDP gives it shards. "
        "Use an elementwise optimizer (SGD, Adam, AdamW, ...), or NO_SHARD. If it does "
        "all-reduce what it needs, give it the attribute `supports_shards = True`."
    )


def follow_state(optimizer: Optimizer) -> None:
    """From now on, what the optimizer saves is stamped, and what it loads is checked."""
    # A wrapper such as Lookahead may skip Optimizer.__init__, and leave saving to the one inside.
    if optimizer not in _checked and hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        _checked[optimizer] = False
        optimizer.register_state_dict_post_hook(stamp_state)
        optimizer.register_load_state_dict_post_hook(_note_load)


def _note_load(optimizer: Optimizer) -> None:
    _checked[optimizer] = False
