"""The torch operations that a ShardedTensor applies to its local tensor, with no collective.

They include all that `torch.nn.init.trunc_normal_` is made of, since it has no override hook.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from .tensor import ShardedTensor

_MATH = ["abs", "add", "clamp", "div", "erfinv", "exp", "log", "mul", "neg", "pow", "sqrt", "sub"]
_COMPARISONS = ["eq", "ge", "gt", "le", "lt", "ne"]
_BINARY = ["add", "and", "mul", "or", "pow", "sub", "truediv"]

# A copy of each term is a copy of the sum, so these accept Partial too.
_COPIES = {"clone", "contiguous", "detach", "copy_"}

METHODS = frozenset(
    [*_MATH, *_COMPARISONS, *_COPIES, "fill_", "zero_", "bfloat16", "double", "float", "half", "to"]
    + [f"{name}_" for name in _MATH]
    + [f"__{name}__" for name in [*_COMPARISONS, "abs", "invert", "neg"]]
    + [f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")]
)
FUNCTIONS = frozenset(
    getattr(torch, name)
    for name in [*_MATH, *_COMPARISONS, "clone", "where"]
    + [f"{name}_like" for name in ("empty", "full", "ones", "zeros")]
)


class UnsupportedOperation(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` tells the truth."""


def unsupported(name: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"ShardedTensor does not support {name}: use it on full_tensor() or on "
        "local_shards()[i].tensor, or compute with fsdp_lite.spmd.trace"
    )


def refuse_partial(tensor: ShardedTensor, name: str) -> None:
    if tensor._layout.is_partial:
        raise ValueError(
            f"{name} cannot be applied to a Partial tensor, whose ranks hold the terms of a sum: "
            f"reshard({list(tensor._layout.summed().placements)}) first"
        )


def apply(
    cls: type[ShardedTensor],
    function: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    first = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, cls))
    if name not in _COPIES:
        refuse_partial(first, name)
    if function is torch.where and len(args) + len(kwargs) == 1:
        raise unsupported("torch.where(condition)")
    if kwargs.get("out") is not None:
        raise unsupported(f"{name}(out=)")
    if kwargs.get("requires_grad"):
        raise unsupported("requires_grad=True")
    if kwargs.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
        raise unsupported(str(kwargs["memory_format"]))
    if name == "copy_":
        source = args[1] if len(args) > 1 else kwargs.get("other")
        if not isinstance(source, cls):
            refuse_partial(first, "copy_ of a plain value")
        elif source.dtype != first.dtype:
            refuse_partial(first, "copy_ from another dtype")
    # A rank that is left out of a scalar must promote dtypes, and raise, as the others do.
    stands_in = first._local.dim() != first.ndim == 0
    owners = {}

    def unwrap(arg: Any) -> Any:
        if isinstance(arg, cls):
            if arg._layout != first._layout:
                raise ValueError(
                    f"{name} needs operands of one shape and layout, but got {first!r} and "
                    f"{arg!r}: reshard one of them"
                )
            local = arg._local.new_ones(()) if stands_in else arg._local
            owners[id(local)] = arg
            return local
        if isinstance(arg, torch.Tensor) and arg.dim():
            raise TypeError(
                f"{name} cannot mix a ShardedTensor with a plain tensor of shape "
                f"{tuple(arg.shape)}: pass that through shard_tensor() first"
            )
        return arg

    local_args = [unwrap(arg) for arg in args]
    local_kwargs = {key: unwrap(arg) for key, arg in kwargs.items()}
    with torch.no_grad():
        result = function(*local_args, **local_kwargs)
    if result is NotImplemented:
        return result
    if id(result) in owners:
        return owners[id(result)]
    return cls._wrap(result.new_empty(0) if stands_in else result, first._layout)
