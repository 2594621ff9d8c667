"""Sorts torch's functions by what they mean when they are given a shard."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Kind(enum.Enum):
    UNRELATED = enum.auto()  # its result is not made of the shard's elements
    ALIAS = enum.auto()
    DIMENSIONS = enum.auto()
    SHAPE = enum.auto()
    ELEMENTWISE = enum.auto()
    RANDOM_FILL = enum.auto()
    SUM = enum.auto()  # reduces to a number that the other ranks' elements would add to
    PRODUCT = enum.auto()  # of matrices, or a sum if its operands are taken as vectors
    EXTREME = enum.auto()  # reduces to one of the elements
    RESHAPE = enum.auto()
    FLATTENING = enum.auto()  # takes a shard as the run of elements that it is
    INDEX = enum.auto()
    WHOLE = enum.auto()  # runs on a flat shard, but has no use there
    EXCHANGE = enum.auto()  # a function of torch.distributed
    OTHER = enum.auto()  # ambiguous if it makes or changes a tensor


class Operation(NamedTuple):
    name: str  # without the marks of its batched, in-place and operator forms
    kind: Kind
    writes: bool  # to its first argument
    batched: bool  # takes lists, and pairs their tensors by position


_NAMES = {
    Kind.UNRELATED: """backward grad base requires_grad share_memory is_leaf device dtype
        new new_empty new_full new_ones new_zeros new_tensor new_empty_strided""",
    Kind.ALIAS: "data detach",
    Kind.DIMENSIONS: "dim ndim ndimension",
    Kind.SHAPE: "shape size",
    # Those that torch does not tag as pointwise.
    Kind.ELEMENTWISE: """copy fill zero constant to type type_as cpu cuda pin_memory contiguous
        float double half bfloat16 long int short char byte bool cfloat cdouble
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        bernoulli normal dropout complex real imag conj resolve_conj isclose to_dense
        arccos arccosh arcsin arcsinh arctan arctanh fix expit softsign
        absolute arctan2 divide floor_divide multiply negative subtract
        greater greater_equal less less_equal not_equal
        truediv floordiv mod and or xor invert lshift rshift pos
        fused_adam fused_adamw fused_adagrad fused_sgd
        amp_foreach_non_finite_check_and_unscale""",
    Kind.SUM: """sum nansum mean nanmean prod norm linalg_norm linalg_vector_norm powsum dist
        count_nonzero std var std_mean var_mean logsumexp mse_loss l1_loss dot vdot
        linalg_vecdot cosine_similarity""",
    Kind.PRODUCT: "matmul inner einsum tensordot linear",
    Kind.EXTREME: "max min amax amin aminmax any all median",
    Kind.RESHAPE: "view view_as reshape reshape_as flatten ravel expand_as",
    Kind.FLATTENING: """cat concat concatenate stack hstack pad histc masked_select view_as_real
        flatten_dense_tensors""",
    Kind.INDEX: "getitem setitem",
    Kind.WHOLE: "t T H transpose swapaxes swapdims permute normalize softmax log_softmax",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_RANDOM_FILLS = {"bernoulli", "normal", "uniform", "random", "exponential", "log_normal", "cauchy"}
_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {f"i{name}" for name in _OPERATORS.split()}
_REFLECTED = {f"r{name}" for name in _OPERATORS.split()}


@functools.lru_cache(maxsize=4096)
def classify(func: Callable[..., Any]) -> Operation:
    spelling = getattr(func, "overloadpacket", func).__name__
    writes = spelling in ("__set__", "__setitem__") or (spelling[-1:] == "_" != spelling[-2:-1])
    if spelling in ("__get__", "__set__", "__delete__"):
        name = getattr(func.__self__, "__name__", "").strip("_")  # type: ignore[attr-defined]
        if spelling != "__get__":
            assigns = writes and name in ("data", "grad")
            return Operation(name, Kind.ELEMENTWISE if assigns else Kind.UNRELATED, writes, False)
    else:
        name = spelling.strip("_").removeprefix("foreach_").removeprefix("special_")
    if spelling.startswith("__") and name in _IN_PLACE | _REFLECTED:
        writes, name = name in _IN_PLACE, name[1:]
    if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
        kind = Kind.EXCHANGE
    elif writes and name in _RANDOM_FILLS:
        kind = Kind.RANDOM_FILL
    else:
        kind = _KINDS.get(name, Kind.ELEMENTWISE if _is_pointwise(name) else Kind.OTHER)
    return Operation(name, kind, writes, "_foreach_" in spelling or "_fused_" in spelling)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
