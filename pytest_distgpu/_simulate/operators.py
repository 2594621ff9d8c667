"""Follows every operator: checks the devices of its operands, and places its results."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._check import buffers
from . import (
    effects,
    generators,
    gpus,
    memory,
    placement,
    unsupported,
)
from .gpus import CPU, CPU_DEVICE, thread
from .memory import tensors_in
from .nccl import handles, routing
from .schemas import Operand, Operator, operands_of

_NO_OVERRIDE = torch._C._disabled_torch_dispatch_impl
_BELOW_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
# cuBLAS multiplies no integers. These are the names that its kernels have in torch's error.
_FLOAT_KERNELS = {
    **dict.fromkeys(("mm", "addmm", "addmm_"), "addmm_cuda"),
    **dict.fromkeys(("bmm", "baddbmm", "baddbmm_"), "baddbmm_cuda"),
    **dict.fromkeys(("mv", "addmv", "addmv_"), "addmv_impl_cuda"),
    "dot": "dot",
}
_INTEGERS = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
}
_operators: dict[int, Operator] = {}


class OperatorMode(TorchDispatchMode):
    """Sits at the bottom of each thread's stack of dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper would import dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        subclassed = types and any(kind.__torch_dispatch__ is not _NO_OVERRIDE for kind in types)
        if torch._C._len_torch_dispatch_stack() and (subclassed or is_faking()):
            return func(*args, **kwargs)
        if subclassed:
            return NotImplemented  # the subclass comes back with plain tensors
        operator = _operators.get(id(func)) or _operators.setdefault(id(func), Operator(func))
        with torch._C.DisableTorchFunction():
            if operator.is_composite:
                return self._decompose(operator, args, kwargs)
            if operator.ignored:
                return operator.kernel(*args, **kwargs)
            if buffers.in_flight:
                buffers.see(func, args, kwargs)
            if operator.is_collective:
                return routing.dispatch(operator.overload, args)
            if operator.is_opaque:
                return self._open(operator, args, kwargs)
            return _run(operator, args, kwargs)

    def _decompose(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under inference_mode(), operators such as reshape() and to() arrive whole."""
        __tracebackhide__ = True
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            return operator.overload._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _open(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a functional collective or a custom operator, and follows those that it calls."""
        __tracebackhide__ = True
        operands = operands_of(operator, args, kwargs)
        place = max((tag.place for _, tag, _, _ in operands if tag), default=CPU)
        if place == CPU or torch._C._len_torch_dispatch_stack():
            result = operator.kernel(*args, **kwargs)
        else:
            _require_kernel(operator)
            keys = torch._C._dispatch_keys(operands[0][0]) & _BELOW_MODES
            outer, thread.arguments = thread.arguments, args
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                result = operator.overload.redispatch(keys, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
                thread.arguments = outer
        if place != CPU:
            for tensor in tensors_in(result):
                if tag := memory.tag(tensor, place):
                    tag.firm = True
            if operator.name == "wait_tensor":
                handles.after_any_wait()
        return result


def is_faking() -> bool:
    """Fake tensors hold no data, and have a way of their own to be on a GPU."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _run(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    operands = operands_of(operator, args, kwargs)
    if operator.is_foreach and len({tag and tag.place for _, tag, _, _ in operands}) > 1:
        return _run_on_several_devices(operator, operands, args, kwargs)
    place, firm = placement.common(operator, operands) if operands else placement.guess()
    source = place
    if (device := kwargs.get("device")) is not None:
        asked = thread.asked if device == CPU_DEVICE else gpus.place_of(device)
        if asked is not None:
            place, firm, kwargs = asked, True, {**kwargs, "device": CPU_DEVICE}
        elif device != CPU_DEVICE:
            return operator.kernel(*args, **kwargs)
    if kwargs.get("pin_memory"):  # from a hook inside a call, where the function mode is off
        result = operator.kernel(*args, **{**kwargs, "pin_memory": False})
        memory.tag(result, CPU)
        return result
    if place != CPU:
        _require_kernel(operator)
        if firm and operator.name in _FLOAT_KERNELS:
            _refuse_integers(_FLOAT_KERNELS[operator.name], operands)
    if operator.is_random and firm:
        at = operator.generator_at
        with generators.drawing(place, args[at] if at < len(args) else kwargs.get("generator")):
            result = operator.kernel(*args, **kwargs)
    else:
        result = operator.kernel(*args, **kwargs)
    if operator.is_transfer:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        if operator.name == "_to_copy":
            pinned = non_blocking and source != CPU
            if place != CPU or pinned or not firm:
                memory.tag(result, place, firm)
        effects.record_copy(operator, operands[-1][0], result, non_blocking)
    else:
        effects.record(operator, operands, result, place, firm)
    return result


def _run_on_several_devices(
    operator: Operator, operands: list[Operand], args: Any, kwargs: dict[str, Any]
) -> Any:
    """The tensors of a foreach operator need to agree only with those at the same index."""
    __tracebackhide__ = True
    result = operator.kernel(*args, **kwargs)
    for index in range(len(args[0]) if isinstance(args[0], list) else len(args[1])):
        own = [operand for operand in operands if operand[3] in (index, None)]
        if operator.name == "_foreach_copy_":
            effects.record_copy(operator, own[1][0], own[0][0], len(args) > 2 and args[2])
        else:
            effects.record(
                operator, own, result and result[index], *placement.common(operator, own)
            )
    return result


def _refuse_integers(kernel: str, operands: list[Operand]) -> None:
    __tracebackhide__ = True
    kind = _INTEGERS.get(operands[0][0].dtype)
    if kind and all(each[0].layout == torch.strided and each[0].numel() for each in operands):
        raise NotImplementedError(f"\"{kernel}\" not implemented for '{kind}'")


def _require_kernel(operator: Operator) -> None:
    __tracebackhide__ = True
    if not operator.has_kernel:
        unsupported.skip(f"the CUDA-only kernel {operator.overload.name()}")
