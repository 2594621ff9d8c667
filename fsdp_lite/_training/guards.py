"""Errors for gradients that are not yet reduced, or that autograd would handle by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import unserializable_hook

from . import engine

if TYPE_CHECKING:
    from .flat import Flat

# Inside, shards are plain tensors: for our own code, which knows what they are.
unguarded: Any = torch._C.DisableTorchFunctionSubclass

NOT_REDUCED = (
    "this gradient was accumulated under no_sync() and is not yet reduced. Run the last backward "
    "before the step outside no_sync()."
)

_ALIASES = {torch.Tensor.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_ZEROING = {torch.Tensor.zero_, torch._foreach_zero_}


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
        with unguarded():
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
    with unguarded():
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
