"""Which tensors an operator reads and writes, by its schema."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from . import c10d_private

# Collectives are seen by the kernels.
_NO_DATA_NAMESPACES = ("c10d", "prim", "profiler")
# These use only a tensor's shape or place, or make a view without saying so.
_NO_DATA = (
    *("is_same_size", "is_set_to", "is_pinned", "record_stream", "set_", "resize_as_"),
    *("_has_same_storage_numel", "_has_compatible_shallow_copy_type", "_wrap_tensor_autograd"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_contiguous", "dim", "size"),
)

decomposition = functools.cache(c10d_private.decomposition)


def of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[Any, bool]]:
    """Each tensor whose values the operator uses, and whether it writes them."""
    for position, name, writes in _arguments(operator):
        value = args[position] if position < len(args) else kwargs.get(name)
        for item in value if isinstance(value, list | tuple) else (value,):
            if hasattr(item, "untyped_storage"):  # a scalar can stand for a tensor
                yield item, writes


@functools.cache
def _arguments(operator: Any) -> tuple[tuple[int, str, bool], ...]:
    import torch

    schema = c10d_private.schema(operator)
    namespace, _, name = schema.name.partition("::")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or namespace in _NO_DATA_NAMESPACES or name in _NO_DATA or name.startswith("sym_"):
        return ()
    shape_only = namespace == "aten" and (
        name.endswith("_like") or name.startswith(("new_", "_new_"))
    )
    found = (
        (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for position, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type)
    )
    return tuple(argument for argument in found if argument[2] or not shape_only)
