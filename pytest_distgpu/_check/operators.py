"""The one table of c10d's operators: what their arguments mean, and what NCCL does with them.

The operators are defined in torch/csrc/distributed/c10d/Ops.cpp. The columns on NCCL come from the
method of ProcessGroupNCCL.cpp that each one calls, and from torch/csrc/cuda/nccl.cpp.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core import torch_private

if TYPE_CHECKING:
    from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]


class Strides(enum.Enum):
    """What ProcessGroupNCCL does about the strides of an argument."""

    CONTIGUOUS = "It raises unless the tensor is contiguous or channels-last."
    DENSE = "It raises if the tensor has gaps."
    UNCHECKED = "It gives NCCL the address and the number of elements, and no more."
    COPIED = "It copies to or from a buffer of its own, so any strides will do."


@dataclass(frozen=True)
class Operator:
    """One operator of the c10d namespace.

    Its first argument holds the outputs, or the tensors of a call in place. Unless it is in place,
    the second holds the inputs.
    """

    name: str  # as in torch.distributed
    title: str  # what follows "nccl:" in a profile
    first: Strides | None  # None if the argument only says which device is meant
    second: Strides | None = None  # None if it is in place
    data: int | None = 0  # the argument with this rank's contribution, or its buffer
    agreed: int | None = 0  # the argument whose shapes are the same on every rank


_CONTIGUOUS, _DENSE, _UNCHECKED, _COPIED = Strides

OPERATORS = {
    "allreduce_": Operator("all_reduce", "all_reduce", _CONTIGUOUS),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", "allreduce_coalesced", _DENSE),
    "broadcast_": Operator("broadcast", "broadcast", _CONTIGUOUS),
    "reduce_": Operator("reduce", "reduce", _CONTIGUOUS),
    "allgather_": Operator("all_gather", "all_gather", _COPIED, _CONTIGUOUS, 1, 0),
    "allgather_coalesced_": Operator("all_gather_coalesced", "", _COPIED, _COPIED, 1, 1),
    "_allgather_base_": Operator(
        "all_gather_into_tensor", "_all_gather_base", _CONTIGUOUS, _CONTIGUOUS, 1, 1
    ),
    "allgather_into_tensor_coalesced_": Operator(
        "all_gather_into_tensor", "all_gather_into_tensor_coalesced", _UNCHECKED, _UNCHECKED, 1, 1
    ),
    "reduce_scatter_": Operator("reduce_scatter", "reduce_scatter", _CONTIGUOUS, _COPIED, 1, 1),
    "_reduce_scatter_base_": Operator(
        "reduce_scatter_tensor", "_reduce_scatter_base", _UNCHECKED, _UNCHECKED, 1, 0
    ),
    "reduce_scatter_tensor_coalesced_": Operator(
        "reduce_scatter_tensor", "reduce_scatter_tensor_coalesced", _UNCHECKED, _UNCHECKED, 1, 0
    ),
    "gather_": Operator("gather", "gather", _UNCHECKED, _CONTIGUOUS, 1, 1),
    "gather_into_tensor_": Operator(
        "gather_into_tensor", "gather_single", _CONTIGUOUS, _CONTIGUOUS, 1, 1
    ),
    "scatter_": Operator("scatter", "scatter", _UNCHECKED, _UNCHECKED),
    "alltoall_": Operator("all_to_all", "all_to_all", _CONTIGUOUS, _CONTIGUOUS, 1, None),
    "alltoall_base_": Operator(
        "all_to_all_single", "all_to_all", _CONTIGUOUS, _CONTIGUOUS, 1, None
    ),
    "send": Operator("send", "send", _DENSE),
    "recv_": Operator("recv", "recv", _DENSE),
    "recv_any_source_": Operator("recv", "", _DENSE),
    "barrier": Operator("barrier", "all_reduce_barrier", None, None, None, None),
    "monitored_barrier_": Operator("monitored_barrier", "", None, None, None, None),
}

# Functions that wait for an operator which has no `async_op` argument to say so.
BLOCKING = ("send", "recv", "send_object_list", "recv_object_list", "monitored_barrier")

# c10d::ReduceOp::RedOpType
_REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


class Arguments:
    """The arguments of one call of an operator. Ranks here are ranks in the call's group."""

    __slots__ = ("_positions", "first", "group", "operator", "second", "values")

    def __init__(
        self, operator: Operator, positions: Mapping[str, int], values: Sequence[Any], group: Any
    ) -> None:
        """`positions` are those of the schema in this version of torch. `group` is unboxed."""
        self.operator, self._positions, self.values, self.group = operator, positions, values, group
        self.first = self.tensors(0) if operator.first else []
        self.second = self.tensors(1) if operator.second else []

    def get(self, name: str, default: Any = None) -> Any:
        """The dispatcher leaves out trailing arguments that have their default value."""
        position = self._positions.get(name)
        if position is None or position >= len(self.values):
            return default
        return self.values[position]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Arguments:
        """The same call with `function(tensor)` for each of its tensors."""
        __tracebackhide__ = True
        values = list(self.values)
        for position in (0, 1) if self.operator.second else (0,):
            values[position] = _mapped(function, values[position])
        return Arguments(self.operator, self._positions, values, self.group)

    def tensors(self, position: int | None) -> list[Tensor]:
        """Those of one argument, which is a tensor, a list of them or a list of lists."""
        if position is None:
            return []
        value = self.values[position]
        if not isinstance(value, list):
            return [value]
        if value and isinstance(value[0], list):
            return [tensor for inner in value for tensor in inner]
        return value

    @property
    def data(self) -> list[Tensor]:
        return self.tensors(self.operator.data)

    @property
    def any_tensor(self) -> Tensor:
        """One that is on the call's device. Raises IndexError if the call has none."""
        return (self.second or self.first or self.tensors(0))[0]

    @property
    def root(self) -> int | None:
        root: int | None = self.get("root_rank")
        return root

    @property
    def peer(self) -> int | None:
        peer: int | None = self.get("dst", self.get("src"))
        return peer

    @property
    def reduce_op(self) -> str:
        number = _reduce_number(self.get("reduce_op"))
        if number is None:
            return ""
        return _REDUCE_OPS[number] if number < len(_REDUCE_OPS) else str(number)

    def written_and_read(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that the call writes on this rank, and those that it only reads."""
        name = self.operator.name
        if name in ("broadcast", "reduce", "gather_into_tensor"):
            at_root = self.root == self.group.rank()
            if name == "gather_into_tensor" and not at_root:
                return [], self.second
            if at_root == (name == "broadcast"):
                return [], self.first
        if name == "send":
            return [], self.first
        return self.first, self.second

    def exchanged(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The elements that an all-to-all sends to, and expects from, each member."""
        if self.operator.name == "all_to_all":
            return tuple(t.numel() for t in self.second), tuple(t.numel() for t in self.first)
        if self.operator.name == "all_to_all_single":
            return (
                self._split(self.second[0], self.get("input_split_sizes")),
                self._split(self.first[0], self.get("output_split_sizes")),
            )
        return (), ()

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> tuple[int, ...]:
        if rows:
            return tuple(count * math.prod(tensor.shape[1:]) for count in rows)
        members: int = self.group.size()
        return (tensor.numel() // members,) * members

    def key(self) -> tuple[object, ...]:
        """Equal for calls that differ only in their tensors' values."""
        key: list[object] = [self.operator.name, self.operator.title, len(self.first)]
        for tensor in self.first + self.second or self.tensors(0):
            key += tensor.dtype, tensor.shape, tensor.device, tensor.is_sparse or tensor.stride()
        start = 2 if self.operator.second else 1
        for value in self.values[start:]:
            if type(value) is list:  # of numbers
                key.append(tuple(value))
            elif value is None or isinstance(value, int):
                key.append(value)
        if "reduce_op" in self._positions:
            key.append(_reduce_number(self.get("reduce_op")))
        return tuple(key)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    __tracebackhide__ = True
    if isinstance(value, list):
        return [_mapped(function, item) for item in value]
    return function(value)


def _reduce_number(value: Any) -> int | None:
    if value is None:
        return None
    read = getattr(value, "op", None)
    return torch_private.reduce_op_of_caller() if read is None else int(read())


def positions(names: Sequence[str]) -> dict[str, int]:
    """Those of an operator's arguments, by name."""
    return {name: position for position, name in enumerate(names)}


def shapes(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def global_rank(index: int | None, members: Sequence[int]) -> int | None:
    """The global rank of a member. An index that is no member's is left as it is."""
    if index is not None and 0 <= index < len(members):
        return members[index]
    return index
