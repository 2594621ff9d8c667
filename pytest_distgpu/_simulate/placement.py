"""On which device an operator runs, and whether its operands may be where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import gpus, memory
from .gpus import CPU, thread
from .memory import tensors_in
from .schemas import Argument, Operand, Operator

_reducers: dict[int, list[torch.Tensor]] = {}  # an empty tensor beside the parameters of each


def common(operator: Operator, operands: Sequence[Operand]) -> tuple[int, bool]:
    """Where the operator runs, and whether that is firm. Raises if its operands disagree."""
    __tracebackhide__ = True
    place: int | None = None
    guessed: int | None = None
    for tensor, tag, argument, index in operands:
        if tag is not None and not tag.firm:
            guessed = tag.place if guessed is None else max(guessed, tag.place)
            continue
        here = CPU if tag is None else tag.place
        if here == place:
            continue
        if here == CPU:
            listed = index is not None and not operator.is_foreach
            is_number = tensor.dim() == 0 and not argument.written and not listed
            # cat() skips one-dimensional empty tensors.
            if is_number or argument.may_be_on_cpu or (listed and tensor.shape == (0,)):
                if tensor.requires_grad and any(each[1] for each in operands):
                    keep_gradient_at(tensor, CPU)
                continue
        if place is None:
            place = here
        elif not operator.is_transfer and not any(each[0].is_meta for each in operands):
            raise RuntimeError(_mismatch(operator, argument, place, here))
    if place is None:
        return (CPU, True) if guessed is None else (guessed, False)
    thread.last = place
    return place, True


def keep_gradient_at(tensor: torch.Tensor, place: int) -> None:
    """Autograd moves a gradient to its tensor's device, which here would do nothing."""
    hook = _mover(place)
    if hook not in (tensor._backward_hooks or {}).values():
        tensor.register_hook(hook)


@functools.cache
def _mover(place: int) -> Any:
    return torch.utils.hooks.unserializable_hook(lambda grad: grad.to(gpus.device_at(place)))


def _mismatch(operator: Operator, argument: Argument, first: int, second: int) -> str:
    if operator.indexes and argument.name == "indices":
        return (
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({gpus.device_at(first)})"
        )
    return (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{gpus.device_at(first)} and {gpus.device_at(second)}! (when checking argument "
        f"{argument.name} of {operator.name})"
    )


def guess() -> tuple[int, bool]:
    """The place of a tensor that is made from nothing, with no device that Python named."""
    if thread.arguments is not None:
        places = [memory.place(tensor) for tensor in tensors_in(thread.arguments)]
        return (max(places), False) if places else (CPU, True)
    in_backward = torch._C._current_graph_task_id() != -1
    return (thread.last if in_backward else CPU), False


def beside_parameters(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For the C++ of DDP, which makes tensors from nothing that belong beside its parameters."""

    @functools.wraps(plain)
    def call(first: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if args and isinstance(first, torch._C._distributed_c10d.Reducer):
            _reducers[id(first)] = [tensor.new_empty(0) for tensor in args[0][:1]]
        outer = thread.arguments
        thread.arguments = _reducers.get(id(first), args)
        try:
            return plain(first, *args, **kwargs)
        finally:
            thread.arguments = outer

    return call
