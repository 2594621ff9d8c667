"""Which tensors an operator reads and writes, by its schema."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from . import c10d_private
from .regions import Region

# Collectives are seen by the kernels.
_NO_DATA_NAMESPACES = ("c10d", "prim", "profiler")
# These use only a tensor's shape or place, or make a view without saying so.
_NO_DATA = (
    *("is_same_size", "is_set_to", "is_pinned", "record_stream", "set_", "resize_as_"),
    *("_has_same_storage_numel", "_has_compatible_shallow_copy_type", "_wrap_tensor_autograd"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_contiguous", "dim", "size"),
)

# These use only the elements of their first argument that an index or a mask selects. Each key is
# the operator that reads those elements, with the number of further arguments that it takes.
_SELECTING = {
    ("index", 1): ("index", "_unsafe_index", "index_put_", "_index_put_impl_"),
    ("index_select", 2): ("index_select", "index_add_", "index_copy_", "index_fill_"),
    ("gather", 2): ("gather", "scatter_", "scatter_add_", "scatter_reduce_"),
    ("take", 1): ("take", "put_"),
    ("masked_select", 1): ("masked_select", "masked_fill_", "masked_scatter_"),
    ("embedding", 1): ("embedding",),
}
_READERS = {name: reader for reader, names in _SELECTING.items() for name in names}

decomposition = functools.cache(c10d_private.decomposition)


def of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[Any, bool]]:
    """Each tensor whose values the operator uses, and whether it writes them."""
    for position, name, writes in _arguments(operator):
        value = args[position] if position < len(args) else kwargs.get(name)
        for item in value if isinstance(value, list | tuple) else (value,):
            if hasattr(item, "untyped_storage"):  # a scalar can stand for a tensor
                yield item, writes


def selects(op: str, args: Sequence[Any], tensor: Any) -> bool:
    """Whether the operator uses only some of `tensor`, as `selected()` gives them."""
    return op in _READERS and [i for i, given in enumerate(args) if given is tensor] == [0]


def selected(op: str, args: Sequence[Any]) -> list[Region]:
    """The runs of bytes that an indexing operator uses, found by indexing their offsets."""
    import torch

    tensor, (reader, count) = args[0], _READERS[op]
    size = tensor.element_size()
    with c10d_private.no_modes():
        offsets = tensor.new_empty(tensor.untyped_storage().nbytes() // size, dtype=torch.int64)
        torch.arange(len(offsets), out=offsets)
        offsets = offsets.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        try:
            used = getattr(torch.ops.aten, reader)(offsets, *args[1 : 1 + count]).unique()
        except (IndexError, RuntimeError):  # a bad index, for the operator itself to refuse
            return []
        skipped = used - torch.ones_like(used).cumsum(0)  # constant along a run
        lengths = skipped.unique_consecutive(return_counts=True)[1]
        starts = used[lengths.cumsum(0) - lengths]
        return list(map(Region, (starts * size).tolist(), (lengths * size).tolist()))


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
