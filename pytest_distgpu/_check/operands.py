"""Which tensors an operator reads and writes, by its schema."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import c10d_private
from .patches import Function
from .regions import Region

if TYPE_CHECKING:
    from torch import Tensor

FUNCTIONAL_WAIT = "_c10d_functional::wait_tensor"
SET_DATA = "aten::_has_compatible_shallow_copy_type"
# Composite operators that are the only sign of something else, with what reports call that.
_SIGNS = {
    # torch/csrc/utils/tensor_list.cpp and tensor_numpy.cpp
    "aten::resolve_neg": "tolist() or numpy()",
    # VariableHooks::set_data in torch/csrc/autograd/variable.cpp
    SET_DATA: "an assignment to .data",
}
_REPLACE_STORAGE = ("_has_compatible_shallow_copy_type", "set_")
# These use only a tensor's shape or place, or make a view without saying so.
_NO_VALUES = re.compile(
    r"is_same_size|is_set_to|is_pinned|record_stream|resize_|resize_as_|_has_same_storage_numel"
    r"|_unsafe_view|unsafe_split(_with_sizes)?|is_contiguous|dim|size|sym_.*|.*_like|_?new_.*"
    r"|(as_strided|detach|squeeze|unsqueeze|t|transpose)_"
)
_VIEW = re.compile(r"\(a( -> \*)?\)")  # in a schema, an alias that is not written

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


class Operands:
    """One operator, such as "aten::add.Tensor". Its schema is read on first use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.title = _SIGNS.get(name) or _short(name)
        self.replaces_storage = _short(name) in _REPLACE_STORAGE

    @functools.cached_property
    def call(self) -> Function:
        return c10d_private.operator_named(self.name)

    @functools.cached_property
    def _arguments(self) -> list[tuple[int, str, bool]]:
        """The position and the name of each that may hold tensors, and whether it is written."""
        return [
            (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
            for position, argument in enumerate(c10d_private.schema_named(self.name).arguments)
            if "Tensor" in str(argument.type)
        ]

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
        return (tensor for tensor, _ in self._given(self._arguments, args, kwargs))

    def accesses(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[tuple[Tensor, bool]]:
        """Each tensor whose memory a call uses, and whether it writes that."""
        used = self._arguments[:1] if self.replaces_storage else self._arguments
        return self._given(used, args, kwargs)

    @staticmethod
    def _given(
        arguments: list[tuple[int, str, bool]], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[tuple[Tensor, bool]]:
        for position, name, writes in arguments:
            value = args[position] if position < len(args) else kwargs.get(name)
            for item in value if isinstance(value, list | tuple) else (value,):
                if hasattr(item, "untyped_storage"):  # a scalar can stand for a tensor
                    yield item, writes


@functools.cache
def operators_that_use_values() -> frozenset[str]:
    """The names of those in aten, less composites, whose parts show what they use."""
    found = set(_SIGNS)
    for name in c10d_private.aten_operators_with_kernels():
        if not _NO_VALUES.fullmatch(_short(name)):
            given = str(c10d_private.schema_named(name)).partition(") -> ")[0].partition("(")[2]
            if "Tensor" in given and not _VIEW.search(given):
                found.add(name)
    return frozenset(found)


@functools.cache
def named(name: str) -> Operands | None:
    """The operator of that name, if it is one that the check looks at."""
    if name == FUNCTIONAL_WAIT or (name in operators_that_use_values() and name not in _SIGNS):
        return Operands(name)
    return None


def _short(name: str) -> str:
    return name.partition("::")[2].partition(".")[0]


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
