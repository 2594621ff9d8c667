"""What an operator's schema says: its kind, and how it uses each of its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from . import batch_norm, memory
from .memory import Memory

_CPU_KERNELS = (
    *(f"{layout}CPU" for layout in ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor")),
    *(f"Composite{kind}" for kind in ("ExplicitAutograd", "ImplicitAutograd")),
    "CompositeExplicitAutogradNonFunctional",
)
_TRANSFERS = ("copy_", "_to_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_MAY_BE_ON_CPU = ("lengths", "batch_sizes", "input_lengths", "target_lengths", "scalars")
_IGNORED = ("set_", "is_same_size", "_has_same_storage_numel", "is_set_to", "_unsafe_view")
_MOVE_NO_DATA = ("empty", "new_empty", "resize_", "unsafe_split")


@dataclass(frozen=True)
class Argument:
    """An argument that takes a tensor or a list of them."""

    position: int
    name: str
    written: bool
    read: bool
    may_be_on_cpu: bool


class Operator:
    """What an operator's schema says, read once."""

    def __init__(self, overload: Any) -> None:
        schema, tags = overload._schema, overload.tags
        namespace, name = schema.name.split("::")
        self.overload, self.name = overload, name
        self.kernel = batch_norm.KERNELS.get(schema.name, overload._op)
        self.ignored = (
            overload.is_view
            or name in _IGNORED
            or namespace in ("prim", "profiler")
            or (torch.Tag.inplace_view in tags and not name.startswith("resize"))
        )
        self.is_collective = namespace == "c10d"
        self.is_opaque = namespace != "aten"  # it may call other operators that we must see
        kernels = _cpu_kernels(overload.name())
        self.has_kernel = bool(kernels) or schema.name in batch_norm.KERNELS
        self.is_composite = "CompositeImplicitAutograd" in kernels and "CPU" not in kernels
        self.is_foreach = name.startswith("_foreach_")
        self.is_transfer = name in _TRANSFERS
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.moves_data = not name.startswith(_MOVE_NO_DATA)
        self.syncs = torch.Tag.data_dependent_output in tags or (
            torch.Tag.dynamic_output_shape in tags and name not in _INDEXING
        )
        self.may_resize = name == "resize_" or any(each.is_out for each in schema.arguments)
        self.indexes = name in _INDEXING
        # zeros_like() and new_zeros() read only the shape.
        reads = not (name.endswith("_like") or name.startswith("new_"))
        self.arguments = [
            Argument(
                position,
                argument.name,
                bool(argument.alias_info and argument.alias_info.is_write),
                reads,
                argument.name in _MAY_BE_ON_CPU or (self.indexes and argument.name == "indices"),
            )
            for position, argument in enumerate(schema.arguments)
            if "Tensor" in str(argument.type)
        ]
        names = [argument.name for argument in schema.arguments]
        self.generator_at = names.index("generator") if "generator" in names else len(names)


def _cpu_kernels(name: str) -> list[str]:
    if not torch._C._dispatch_has_kernel(name):
        return ["CPU"]  # one of TorchScript's own
    return [
        key for key in _CPU_KERNELS if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    ]


# A tensor, its tag, its argument, and its index if the argument is a list.
Operand = tuple[torch.Tensor, "Memory | None", Argument, "int | None"]


def operands_of(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[Operand]:
    found: list[Operand] = []
    for argument in operator.arguments:
        at = argument.position
        value = args[at] if at < len(args) else kwargs.get(argument.name)
        if isinstance(value, torch.Tensor):
            found.append((value, memory.of(value), argument, None))
        elif isinstance(value, list):
            found += [
                (each, memory.of(each), argument, index)
                for index, each in enumerate(value)
                if each is not None
            ]
    return found
