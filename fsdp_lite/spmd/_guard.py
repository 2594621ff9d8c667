"""Refuse, while tracing, what a graph of ATen ops would get wrong without a word."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ._graph import draws, instances

aten = torch.ops.aten

_FIRST_MARK = 0x2F6B_91C4_D07A_3E85  # a seed that no function would choose


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


@contextlib.contextmanager
def guarded(inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """Watch a function of those inputs. This reseeds the default generator."""
    with _DataGuard(), _OpGuard(inputs):
        yield


class _DataGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise ValueError("trace cannot see an assignment to .data: use .data.copy_() instead")
        return func(*args, **(kwargs or {}))


class _OpGuard(TorchDispatchMode):
    supports_higher_order_operators = True  # so as to refuse them by name

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs = inputs
        self._mark = _FIRST_MARK
        torch.default_generator.manual_seed(self._mark)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(op, "_schema"):
            raise ValueError(
                f"trace does not support {op}, which is no ATen op: to branch, use torch.where"
            )
        if "c10d" in op.namespace:
            raise ValueError(
                f"the function calls a collective ({op}): write it for whole tensors in one "
                "process, and trace puts in the collectives"
            )
        if op is aten.native_batch_norm.default and args[3] is not None and args[5]:
            op = aten._native_batch_norm_legit.default  # admits that it updates the statistics
        if draws(op):
            self._check_draw(op, (args, kwargs))
        if mutates(op):
            for index, formal in enumerate(op._schema.arguments):
                if formal.alias_info and formal.alias_info.is_write:
                    actual = args[index] if index < len(args) else kwargs.get(formal.name)
                    for tensor in instances(Tensor, actual):
                        self._check_write(op, tensor)
        return op(*args, **kwargs)

    def _check_draw(self, op: Any, arguments: Any) -> None:
        """Seeding is no op, so a program would draw new numbers where the function repeats some.

        A traced draw leaves the generator as it is. Giving it a new seed at each draw makes any
        other seed, and any return to a saved state, show at the next one.
        """
        if any(instances(torch.Generator, arguments)):
            raise ValueError(
                f"trace cannot follow the generator given to {op}: leave out generator=, or draw "
                "outside the function and pass the numbers as an input"
            )
        if torch.default_generator.initial_seed() != self._mark:
            raise ValueError(
                f"the function seeds or rewinds the random generator before a draw ({op}), as "
                "activation checkpointing does for dropout, and trace cannot repeat that: seed "
                "before program.run(), and keep random ops out of checkpoint()"
            )
        self._mark += 1
        torch.default_generator.manual_seed(self._mark)

    def _check_write(self, op: Any, tensor: Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base
        outer = None if isinstance(base, FakeTensor) else "a tensor from outside it"
        for name, given in self._inputs.items():
            if given.untyped_storage() is tensor.untyped_storage():
                outer = f"its input {name!r}"
        if outer:
            raise ValueError(f"the function changes {outer} in place ({op}): clone() it first")
