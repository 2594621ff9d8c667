"""Errors for gradients that are not yet reduced, or that autograd would handle by itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.utils import _pytree as pytree
from torch.utils.hooks import unserializable_hook

from . import engine

if TYPE_CHECKING:
    from .flat import Flat

# Inside, `__torch_function__` of a tensor subclass is not called.
unguarded: Any = torch._C.DisableTorchFunctionSubclass

NOT_REDUCED = (
    "this gradient was accumulated under no_sync() and is not yet reduced. Run the last backward "
    "before the step outside no_sync()."
)

_ALIASES = {torch.Tensor.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_ZEROING = {torch.Tensor.zero_, torch._foreach_zero_}
_DESCRIBING = ("__get__", "requires_grad_", "size", "numel", "dim")


class PendingGrad(torch.Tensor):
    """The `.grad` of a parameter after a backward under no_sync(). It can only be zeroed.

    It carries this rank's own sum, so `zero_grad()` discards that, as in plain training.
    """

    unreduced: torch.Tensor | None  # whole
    earlier: torch.Tensor | None  # the `.grad` that this one stands in for
    _flat: weakref.ref[Flat]
    _index: int  # of its parameter

    @classmethod
    def of(cls, flat: Flat, index: int) -> PendingGrad:
        parameter = flat.parameters[index]
        grad = torch.Tensor._make_subclass(cls, parameter.new_zeros(()).expand(parameter.shape))
        grad.unreduced, grad.earlier = None, parameter.grad
        grad._flat, grad._index = weakref.ref(flat), index
        return grad

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with unguarded():
            if func in _ALIASES:
                return args[0]
            if func in _ZEROING:
                args = pytree.tree_map_only(cls, cls._discard, args)
            elif func.__name__ not in _DESCRIBING:
                args, kwargs = pytree.tree_map_only(cls, settled, (args, kwargs))
            return func(*args, **(kwargs or {}))

    def _discard(self) -> torch.Tensor:
        """Drops the sum, and gives the parameter an ordinary gradient again."""
        flat, index = self._flat(), self._index
        if flat is not None and (parameter := flat.parameters[index]).grad is self:
            parameter.grad = self.earlier
            if self.earlier is None:  # ranks that left it unused get theirs in the next backward
                flat.set_grad(index, torch.zeros_like(flat.shard(index)), is_blank=True)
            self.earlier = parameter.grad
        if self.earlier is None:
            self.earlier = torch.zeros_like(self)
        self.unreduced = None
        return self.earlier

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gradient not yet reduced>"


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or what a PendingGrad stands for. Raises if that is not yet reduced."""
    if not isinstance(tensor, PendingGrad):
        return tensor
    if tensor.unreduced is not None or tensor.earlier is None:
        raise RuntimeError(NOT_REDUCED)
    return tensor.earlier


def guard_parameters(flat: Flat) -> None:
    """A parameter gets its gradient from us. Autograd must neither add nor expect one."""
    for index, parameter in enumerate(flat.parameters):
        if not parameter.requires_grad:
            continue
        if not flat.guarded[index]:
            flat.guarded[index] = True
            parameter.register_hook(_refusal(flat.names, index))
        if engine.gradient_hook_count(parameter) > 1:
            raise RuntimeError(has_gradient_hook(flat.names[index]))


def has_gradient_hook(name: str) -> str:
    return (
        f"{name!r} has a gradient hook, which FSDP cannot call. Remove it, and edit the gradient "
        "after backward."
    )


@unserializable_hook  # type: ignore[untyped-decorator]
def refuse_second_derivative(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "cannot differentiate through the `.grad` of a parameter under FSDP, since its reduction "
        "keeps no graph. Second derivatives by the input work, with torch.autograd.grad()."
    )


def _refusal(names: list[str], index: int) -> Callable[[torch.Tensor | None], None]:
    def refuse(grad: torch.Tensor | None) -> None:
        if grad is not None:
            raise RuntimeError(
                f"the loss uses {names[index]!r} outside the model's forward, or through a "
                "reference taken before it, where FSDP cannot average its gradient. Compute that "
                "term inside forward, from the module's attribute. For an L2 penalty, use the "
                "optimizer's weight_decay."
            )

    unserializable_hook(refuse)
    return refuse
