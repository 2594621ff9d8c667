"""What the arguments of each c10d operator say about the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Operator:
    name: str  # as in torch.distributed
    data: int | None = 0  # the argument with this rank's contribution, or its buffer
    agreed: int | None = 0  # the argument whose shapes are the same on every rank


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
    "scatter_": Operator("scatter"),
    "alltoall_": Operator("all_to_all", 1, None),
    "alltoall_base_": Operator("all_to_all_single", 1, None),
    "send": Operator("send"),
    "recv_": Operator("recv"),
    "recv_any_source_": Operator("recv"),
    "barrier": Operator("barrier", None, None),
    "monitored_barrier_": Operator("monitored_barrier", None, None),
}

# c10d::ReduceOp::RedOpType
REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


def tensors(arguments: Sequence[Any], index: int | None) -> list[Any]:
    if index is None:
        return []
    value = arguments[index]
    if not isinstance(value, list):
        return [value]
    return [t for inner in value for t in inner] if value and isinstance(value[0], list) else value


def shapes(found: Sequence[Any]) -> Shapes:
    return tuple([tuple(tensor.shape) for tensor in found])


def dtype_name(found: Sequence[Any]) -> str:
    if not found:
        return ""
    return ("sparse " if found[0].is_sparse else "") + str(found[0].dtype).removeprefix("torch.")


def exchanged(arguments: Sequence[Any], members: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The elements that an all-to-all sends to, and expects from, each member."""

    def sizes(value: Any, splits: int) -> tuple[int, ...]:
        if isinstance(value, list):
            return tuple(tensor.numel() for tensor in value)
        if arguments[splits]:
            row = math.prod(value.shape[1:])
            return tuple(rows * row for rows in arguments[splits])
        return (value.numel() // members,) * members

    return sizes(arguments[1], 4), sizes(arguments[0], 3)
