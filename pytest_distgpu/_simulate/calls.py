"""A call of an operator, as the device hands it to Python: by name, with a flat list of values."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class OperatorCall:
    """An operator with its arguments."""

    def __init__(self, full_name: str, values: Sequence[Any]) -> None:
        self.operator = operator_named(full_name)
        self.namespace, _, self.name = self.operator._schema.name.partition("::")
        self.arguments = {}  # by name, in the schema's order
        for argument, value in zip(self.operator._schema.arguments, values, strict=True):
            is_dtype = value is not None and "ScalarType" in str(argument.real_type)
            self.arguments[argument.name] = _dtype(value) if is_dtype else value

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def tensors(self) -> Iterator[tuple[torch.Argument, torch.Tensor]]:
        """Each tensor, also of a list, with the argument that it is in."""
        for argument in self.operator._schema.arguments:
            value = self.arguments[argument.name]
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, torch.Tensor):
                    yield argument, each

    @property
    def first(self) -> torch.Tensor:
        return next(self.tensors())[1]

    def run(self, function: Any, values: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """Calls a function with the operator's signature, and returns a tuple of its results."""
        __tracebackhide__ = True
        schema = self.operator._schema
        args, kwargs = [], {}
        for argument, value in zip(
            schema.arguments, values or self.arguments.values(), strict=True
        ):
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        results = function(*args, **kwargs)
        return (results,) if len(schema.returns) == 1 else tuple(results or ())


def operator_named(full_name: str) -> Any:
    """The overload that has a name such as "aten::add.Tensor"."""
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


@functools.cache
def _dtype(number: int) -> torch.dtype:
    """The dispatcher gives a dtype by its number."""
    return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype  # type: ignore[no-any-return]
