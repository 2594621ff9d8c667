"""What the arguments of each c10d operator say about the call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core import torch_private

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Operator:
    """One operator of the c10d namespace."""

    name: str  # as in torch.distributed
    data: int | None = 0  # the argument with this rank's contribution, or its buffer
    agreed: int | None = 0  # the argument whose shapes are the same on every rank
    arguments: tuple[str, ...] = ()  # their names in this version of torch

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        # The dispatcher leaves out trailing arguments that have their default value.
        return dict(zip(self.arguments, arguments, strict=False))

    def any_tensor(self, arguments: Sequence[Any]) -> Any:
        return (tensors(arguments, 0) or tensors(arguments, self.data))[0]

    def operands(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The tensors of the first argument and, if the operator is not in place, of the second."""
        apart = self.arguments[1] != "process_group"
        return tensors(arguments, 0), tensors(arguments, 1 if apart else None)

    def key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Equal for calls that differ only in their tensors' values."""
        key: list[Any] = [self.name]
        for name, value in zip(self.arguments, arguments, strict=False):
            if value is None or isinstance(value, int):
                key.append(value)
            elif name == "reduce_op":
                key.append(_reduce_number(value))
            elif name != "process_group":
                key.append(_key(value))
        return tuple(key)

    def exchanged(self, arguments: Sequence[Any], members: int) -> tuple[tuple[int, ...], ...]:
        """The elements that an all-to-all sends to, and expects from, each member."""

        def sizes(value: Any, splits: int) -> tuple[int, ...]:
            if not self.name.startswith("all_to_all"):
                return ()
            if isinstance(value, list):
                return tuple(tensor.numel() for tensor in value)
            if arguments[splits]:
                row = math.prod(value.shape[1:])
                return tuple(rows * row for rows in arguments[splits])
            return (value.numel() // members,) * members

        return sizes(arguments[1], 4), sizes(arguments[0], 3)


OPERATORS = {
    "allreduce_": Operator("all_reduce"),
    "allreduce_coalesced_": Operator("all_reduce_coalesced"),
    "broadcast_": Operator("broadcast"),
    "reduce_": Operator("reduce"),
    "allgather_": Operator("all_gather", 1, 0),
    "allgather_coalesced_": Operator("all_gather_coalesced", 1, 1),
    "_allgather_base_": Operator("all_gather_into_tensor", 1, 1),
    "allgather_into_tensor_coalesced_": Operator("all_gather_into_tensor", 1, 1),
    "reduce_scatter_": Operator("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": Operator("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter_tensor", 1, 0),
    "gather_": Operator("gather", 1, 1),
    "gather_into_tensor_": Operator("gather_into_tensor", 1, 1),
    "scatter_": Operator("scatter"),
    "alltoall_": Operator("all_to_all", 1, None),
    "alltoall_base_": Operator("all_to_all_single", 1, None),
    "send": Operator("send"),
    "recv_": Operator("recv"),
    "recv_any_source_": Operator("recv"),
    "barrier": Operator("barrier", None, None),
    "monitored_barrier_": Operator("monitored_barrier", None, None),
}

# Functions that wait for an operator which has no `async_op` argument to say so.
BLOCKING = ("send", "recv", "send_object_list", "recv_object_list", "monitored_barrier")

# c10d::ReduceOp::RedOpType
_REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


def _key(value: Any) -> Any:
    if isinstance(value, list):
        return _key(value[0]) if len(value) == 1 else tuple([_key(item) for item in value])
    if isinstance(value, int):
        return value
    return value.dtype, value.shape, value.is_cpu, value.is_sparse or value.stride()


def tensors(arguments: Sequence[Any], index: int | None) -> list[Any]:
    if index is None:
        return []
    value = arguments[index]
    if not isinstance(value, list):
        return [value]
    return [t for inner in value for t in inner] if value and isinstance(value[0], list) else value


def shapes(found: Sequence[Any]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in found)


def dtype_name(found: Sequence[Any]) -> str:
    names = ("sparse " * t.is_sparse + str(t.dtype).removeprefix("torch.") for t in found)
    return "/".join(dict.fromkeys(names))


def reduce_op(named: Mapping[str, Any]) -> str:
    number = _reduce_number(named.get("reduce_op"))
    if number is None:
        return ""
    return _REDUCE_OPS[number] if number < len(_REDUCE_OPS) else str(number)


def _reduce_number(value: Any) -> int | None:
    if value is None:
        return None
    read = getattr(value, "op", None)
    return torch_private.reduce_op_of_caller() if read is None else int(read())


def root(named: Mapping[str, Any], members: Sequence[int]) -> int | None:
    return _global_rank(named.get("root_rank"), members)


def peer(named: Mapping[str, Any], members: Sequence[int]) -> int | None:
    return _global_rank(named.get("dst", named.get("src")), members)


def _global_rank(index: int | None, members: Sequence[int]) -> int | None:
    return members[index] if index is not None and 0 <= index < len(members) else index
