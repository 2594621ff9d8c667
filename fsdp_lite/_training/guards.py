"""Errors for code that takes a shard for the whole, and would get a wrong number in silence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from . import engine
from .flat import Flat, home_of
from .groups import Groups

NOT_REDUCED = (
    "this gradient was accumulated under no_sync() and is not yet reduced. Run the last backward "
    "before the step outside no_sync()."
)

_NORMS = {
    torch.norm,
    torch.Tensor.norm,
    torch.linalg.norm,
    torch.linalg.vector_norm,
    torch._foreach_norm,
}
_ALIASES = {torch.Tensor.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_ZEROING = {torch.Tensor.zero_, torch._foreach_zero_}
# By name, to include the versions in other libraries.
_WHOLE_TENSOR_OPTIMIZERS = {
    "adafactor",
    "lamb",
    "lars",
    "lbfgs",
    "muon",
    "shampoo",
    "zeroredundancyoptimizer",
}


class GradShard(torch.Tensor):
    """The `.grad` of a shard. Operations on it give plain tensors."""

    groups: Groups

    @classmethod
    def of(cls, tensor: torch.Tensor, groups: Groups) -> GradShard:
        grad = torch.Tensor._make_subclass(cls, tensor)
        grad.groups = groups
        return grad

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if PendingGrad in types:
            return NotImplemented
        if func in _NORMS:
            raise RuntimeError(
                "this is one rank's shard of a gradient, so its norm is not the gradient's. Use "
                "model.clip_grad_norm_(max_norm), which returns the total norm, or look inside "
                "FSDP.summon_full_params(model, with_grads=True)."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in _ALIASES:
            return cls.of(result, args[0].groups)
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            # GradScaler must skip the step on all ranks when one of them holds an overflow.
            for groups in dict.fromkeys(grad.groups for grad in args[0] if isinstance(grad, cls)):
                groups.all_reduce(args[1], torch.distributed.ReduceOp.MAX)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return plain(self).clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))


class PendingGrad(torch.Tensor):
    """The `.grad` of a shard after a backward under no_sync(). It can only be zeroed.

    It carries this rank's own sum, so `zero_grad()` discards that, as in plain training.
    """

    unreduced: torch.Tensor | None  # full-shaped
    earlier: torch.Tensor | None  # the `.grad` that this one stands in for

    @classmethod
    def of(cls, parameter: torch.Tensor) -> PendingGrad:
        earlier = parameter.grad
        data = torch.zeros_like(parameter) if earlier is None else plain(earlier)
        grad = torch.Tensor._make_subclass(cls, data)
        grad.unreduced, grad.earlier = None, earlier
        return grad

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _ZEROING:
                for grad in args[0] if isinstance(args[0], list | tuple) else args[:1]:
                    if isinstance(grad, cls):
                        grad.unreduced, grad.earlier = None, plain(grad)
            elif func in _ALIASES:
                return args[0]
            elif func.__name__ not in ("__get__", "requires_grad_", "size", "numel", "dim"):
                for value in args:
                    for grad in value if isinstance(value, list | tuple) else [value]:
                        require_reduced(grad)
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gradient not yet reduced>"


def plain(grad: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return grad.detach()


def require_reduced(grad: object) -> None:
    if isinstance(grad, PendingGrad) and grad.unreduced is not None:
        raise RuntimeError(NOT_REDUCED)


def guard_shards(flat: Flat) -> None:
    """A shard gets its gradient from us. Autograd must neither add one nor expect to see one."""
    for index, parameter in enumerate(flat.parameters):
        if not parameter.requires_grad:
            continue
        if not flat.guarded[index]:
            flat.guarded[index] = True
            parameter.register_hook(_refusal(flat.names, index))
        if engine.gradient_hook_count(parameter) > 1:
            raise RuntimeError(
                f"{flat.names[index]!r} has a gradient hook, which FSDP cannot call. Edit the "
                "gradients after backward, inside FSDP.summon_full_params(model, with_grads=True)."
            )


def _refusal(names: list[str], index: int) -> Callable[[torch.Tensor | None], None]:
    def refuse(grad: torch.Tensor | None) -> None:
        if grad is not None:
            raise RuntimeError(
                f"the loss uses {names[index]!r} outside the model's forward, or through a "
                "reference taken before it; there it is only this rank's shard. Compute that term "
                "inside forward, from the module's attribute. For an L2 penalty, use the "
                "optimizer's weight_decay."
            )

    unserializable_hook(refuse)
    return refuse


@functools.cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _WHOLE_TENSOR_OPTIMIZERS.isdisjoint(cls.__name__.lower() for cls in type(optimizer).mro()):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (home := home_of(parameter)) and home[0].sharded:
                raise RuntimeError(
                    f"{type(optimizer).__name__} needs whole parameters, and FSDP gives it shards. "
                    "Use an elementwise optimizer (SGD, Adam, AdamW, ...), or NO_SHARD."
                )
