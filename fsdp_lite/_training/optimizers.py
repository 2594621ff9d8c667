"""What happens around each step of an optimizer that holds a wrapper's parameters.

Any optimizer is right on FSDPTensors. These hooks check its state and its other parameters, and
let torch's elementwise optimizers step directly on the shards, which saves half of a small step.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer
from torch.utils._pytree import tree_leaves

from . import order, scalars
from .copies import require_no_summoned
from .fsdp_tensor import FSDPTensor, Run, whole_run
from .groups import Groups
from .optimizer_state import ELEMENTWISE, adopt_state
from .outsiders import Outsiders

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ORIGINALS = "_fsdp_lite_originals"  # on a stand-in optimizer: the parameter of each shard


@dataclass
class _Record:
    """What is known of one optimizer."""

    is_adopted: bool = False  # adopt_state() has run since it last loaded a state
    outsiders: Outsiders = field(default_factory=Outsiders)


step_checks: list[Callable[[Optimizer], None]] = []  # more that are called before each step
_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    torch_optimizer.register_optimizer_step_pre_hook(_begin_step)
    torch_optimizer.register_optimizer_step_post_hook(_end_step)
    # As DTensor does, or optimizers would not choose their batched kernels on a GPU.
    torch_optimizer._foreach_supported_types.append(FSDPTensor)
    torch.utils._foreach_utils._foreach_supported_types.append(FSDPTensor)


def _begin_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_check)(optimizer)
        return None
    _check(optimizer)
    has_closure = any(argument is not None for argument in (*args[1:], *kwargs.values()))
    if has_closure or type(optimizer) not in ELEMENTWISE or _has_other_hooks(optimizer):
        return None
    stand_in = _on_shards(optimizer)
    # `step` runs on the arguments that a hook returns: see Optimizer.profile_hook_step.
    return None if stand_in is None else ((stand_in, *args[1:]), kwargs)


def _check(optimizer: Optimizer) -> None:
    record = _records.get(optimizer)
    if record is None:
        record = _records[optimizer] = _Record()
        # A wrapper such as Lookahead may skip Optimizer.__init__, and load through the one inside.
        if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
            optimizer.register_load_state_dict_post_hook(_note_load)
    if not record.is_adopted:
        require_no_summoned(optimizer)
        adopt_state(optimizer)
        record.is_adopted = True
    for check in step_checks:
        check(optimizer)
    record.outsiders.check(optimizer)
    order.set_stepping(True)


def _note_load(optimizer: Optimizer) -> None:
    if record := _records.get(optimizer):
        record.is_adopted = False


def _end_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(order.set_stepping)(False)
        return
    order.set_stepping(False)
    stand_in = args[0]
    originals = vars(stand_in).get(_ORIGINALS)
    if originals is None:
        return
    torch.autograd.graph.increment_version(list(originals.values()))
    for shard, state in stand_in.state.items():
        parameter = originals.get(shard)
        if parameter is None:
            optimizer.state[shard] = state
            continue
        own = optimizer.state[parameter]
        for name, value in state.items():
            if not (isinstance(value, torch.Tensor) and value.dim()):
                own[name] = value
            elif (run := whole_run(own.get(name))) is None or run.shard is not value:
                own[name] = FSDPTensor.of(Run(value, parameter._run.cut), parameter.shape)


def _has_other_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook could change what the stand-in has copied, or read its state too early."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or next(reversed(torch_optimizer._global_optimizer_pre_hooks.values())) is not _begin_step
        or next(iter(torch_optimizer._global_optimizer_post_hooks.values())) is not _end_step
    )


def _on_shards(optimizer: Optimizer) -> Optimizer | None:
    """A stand-in that holds the shards of the parameters, gradients and state, if all line up.

    The optimizer itself is not changed, so a step that raises leaves nothing to undo.
    """
    originals: dict[torch.Tensor, torch.Tensor] = {}
    groups = []
    digests: dict[Groups, list[scalars.Digest]] = defaultdict(list)
    state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            return None
        groups.append({**group, "params": []})
        cut = None
        for parameter in group["params"]:
            grad = parameter.grad
            if grad is None:
                continue
            own, stand_in = optimizer.state.get(parameter), parameter
            if isinstance(parameter, FSDPTensor):
                shards = _shards(parameter, [parameter, grad, *(own or {}).values()])
                if shards is None or not shards[1].dim():
                    return None
                stand_in = shards[0].detach()
                stand_in.grad = shards[1]
                originals[stand_in], cut = parameter, parameter._run.cut
                if grad._run.writes is None:  # the program has computed it
                    digests[cut.live_groups()].append(grad._run.digest)
                own = own and dict(zip(own, shards[2:], strict=True))
            groups[-1]["params"].append(stand_in)
            if own:
                state[stand_in] = own
        if cut is not None:
            options = tree_leaves([group.get(name) for name in optimizer.defaults])
            digests[cut.live_groups()].append(scalars.digest_of(options))
    if not originals:
        return None
    for ranks, found in digests.items():
        scalars.ledger(ranks).add(scalars.total(found))
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=state, **{_ORIGINALS: originals})
    return copy


def _shards(parameter: FSDPTensor, values: list[Any]) -> list[Any] | None:
    """The shard of each value that is sharded like the parameter. Single numbers stay."""
    cut, shards = parameter._run.cut, []
    for value in values:
        if run := whole_run(value):
            if run.cut is not cut and run.cut != cut:
                return None
            run.require_current()
            value = run.shard
        elif isinstance(value, torch.Tensor) and (value.dim() or type(value) is not torch.Tensor):
            return None
        shards.append(value)
    return shards
