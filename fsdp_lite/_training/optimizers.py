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
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer
from torch.utils._pytree import tree_leaves

from . import order
from .copies import require_no_summoned
from .cut import Cut
from .fsdp_tensor import FSDPTensor, Run, whole_run
from .optimizer_state import ELEMENTWISE, adopt_state
from .outsiders import Outsiders

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LOANS = "_fsdp_lite_loans"  # the attribute of a stand-in optimizer that lists them
_HOOK = -1  # the key of ours among an optimizer's hooks; torch counts its keys up from 0


class _Loan(NamedTuple):
    """The state of one parameter, while a stand-in optimizer steps on it."""

    parameter: torch.Tensor
    cut: Cut | None  # None if it is not sharded
    lent: dict[str, Any]  # as it was before the step
    state: dict[str, Any]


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


def _begin_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_prepare)(optimizer)
    else:
        _prepare(optimizer)


def _end_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(order.set_stepping)(False)
    else:
        order.set_stepping(False)


def _prepare(optimizer: Optimizer) -> None:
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
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if type(optimizer) in ELEMENTWISE and any(isinstance(p, FSDPTensor) for p in parameters):
        # Innermost, so that the program's hooks, which may differ by rank, change nothing here.
        # Optimizer.profile_hook_step runs these after the global pre-hooks, and before the rest.
        before: Any = optimizer._optimizer_step_pre_hooks
        after: Any = optimizer._optimizer_step_post_hooks
        before[_HOOK], after[_HOOK] = _lend, _take_back
        before.move_to_end(_HOOK)
        after.move_to_end(_HOOK, last=False)


def _lend(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_stand_in)(optimizer, args, kwargs)
        return None  # a new stand-in would be compiled again at each step
    stand_in = _stand_in(optimizer, args, kwargs)
    # `step` runs on the arguments that a hook returns.
    return None if stand_in is None else ((stand_in, *args[1:]), kwargs)


def _stand_in(optimizer: Optimizer, args: Any, kwargs: Any) -> Optimizer | None:
    """Notes the scalars, which a step on the shards, or a compiled one, hides from `dispatch`."""
    scale = getattr(optimizer, "grad_scale", None)  # GradScaler sets it for a fused step
    for group in optimizer.param_groups:
        options = tree_leaves([scale, *(group.get(name) for name in optimizer.defaults)])
        sharded = [p for p in group["params"] if isinstance(p, FSDPTensor) and p.grad is not None]
        names = [p._run.cut.name for p in sharded]
        for ledger in {p._run.cut.ledger for p in sharded}:
            ledger.note(options, ledger.origin(names))
    has_closure = any(argument is not None for argument in (*args[1:], *kwargs.values()))
    stand_in = None if has_closure else _on_shards(optimizer)
    order.set_stepping(True, is_checked=stand_in is not None)
    return stand_in


def _note_load(optimizer: Optimizer) -> None:
    if record := _records.get(optimizer):
        record.is_adopted = False


def _take_back(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(order.set_stepping)(True)
        return
    order.set_stepping(True)
    loans: list[_Loan] | None = vars(args[0]).get(_LOANS)
    if loans is None:
        return
    torch.autograd.graph.increment_version([loan.parameter for loan in loans if loan.cut])
    for parameter, cut, lent, state in loans:
        for name, value in state.items():
            if name not in lent or value is not lent[name]:
                if cut and isinstance(value, torch.Tensor) and value.dim():
                    value = FSDPTensor.of(Run(value, cut), parameter.shape)
                optimizer.state[parameter][name] = value


def _on_shards(optimizer: Optimizer) -> Optimizer | None:
    """A stand-in that holds the shards of the parameters, gradients and state, if all line up.

    The optimizer itself is not changed, so a step that raises leaves nothing to undo.
    """
    loans, groups = [], []
    states: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            return None
        stand_ins = []
        for parameter in group["params"]:
            grad = parameter.grad
            if grad is None:
                continue
            stand_in, cut, lent = parameter, None, optimizer.state.get(parameter, {})
            if isinstance(parameter, FSDPTensor):
                run, grad_run = parameter._run, whole_run(grad)
                cut, lent = run.cut, _shards(run.cut, lent)
                if lent is None or grad_run is None or not grad_run.has_cut(cut):
                    return None
                run.require_current()
                grad_run.require_current()
                stand_in = run.shard.detach()
                stand_in.grad = grad_run.shard
            stand_ins.append(stand_in)
            state = states[stand_in] = dict(lent)
            loans.append(_Loan(parameter, cut, lent, state))
        groups.append({**group, "params": stand_ins})
    if not any(loan.cut for loan in loans):
        return None
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=states, **{_LOANS: loans})
    return copy


def _shards(cut: Cut, state: dict[str, Any]) -> dict[str, Any] | None:
    """A parameter's state with shards for what is sharded like it. Single numbers stay."""
    shards = {}
    for name, value in state.items():
        if type(value) is FSDPTensor and value._is_whole_run and value._run.has_cut(cut):
            if value._run.copies is not None:
                value._run.require_current()
            value = value._run.shard
        elif isinstance(value, torch.Tensor) and (type(value) is not torch.Tensor or value.dim()):
            return None
        shards[name] = value
    return shards
