"""Sorts torch's operators by what they need of a sharded tensor, from their schemas and tags."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import torch
from torch._ops import OpOverload


class Kind(enum.Enum):
    COMPOSITE = enum.auto()  # made of others; autograd takes it apart, except in inference mode
    VIEW = enum.auto()
    ELEMENTWISE = enum.auto()
    BATCHED = enum.auto()  # elementwise, on lists whose tensors pair up by position
    FACTORY = enum.auto()  # takes only a dtype and a device from its operand
    RESHAPES_IN_PLACE = enum.auto()
    COLLECTIVE = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Operator:
    kind: Kind
    name: str
    written: tuple[tuple[int, str], ...]  # the position and the name of each argument it writes to
    flags: frozenset[int | str]  # the positions and names of its arguments such as `non_blocking`


# Those that torch's native_functions.yaml does not tag as pointwise.
_ELEMENTWISE = frozenset(
    """_to_copy copy fill zero empty_like zeros_like ones_like full_like masked_fill where
    floor_divide complex polar _fused_adam _fused_adamw _fused_adagrad _fused_sgd
    _amp_foreach_non_finite_check_and_unscale""".split()  # noqa: SIM905
)
_FACTORIES = frozenset(["new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"])


@functools.cache
def describe(func: OpOverload) -> Operator:
    arguments = list(enumerate(func._schema.arguments))
    written = tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)
    flags = [(i, a.name) for i, a in arguments if str(a.type) in ("bool", "Optional[bool]")]
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    kind = Kind.OTHER if is_random and not _is_composite(func) else _kind(func)
    return Operator(kind, func._opname, written, frozenset(key for pair in flags for key in pair))


def _kind(func: OpOverload) -> Kind:
    name = func._opname.removesuffix("_")
    if "c10d" in func.namespace:
        return Kind.COLLECTIVE
    if _is_composite(func):
        return Kind.COMPOSITE
    if torch.Tag.inplace_view in func.tags or name == "set":
        return Kind.RESHAPES_IN_PLACE
    if func.is_view:
        return Kind.VIEW
    if func.name() == "prims::fma":  # into which torch.compile turns the addcmul_() of Adam
        return Kind.ELEMENTWISE
    if func.namespace != "aten":
        return Kind.OTHER
    if name in _FACTORIES:
        return Kind.FACTORY
    if any(str(result.type) not in ("Tensor", "List[Tensor]") for result in func._schema.returns):
        return Kind.OTHER  # such as equal(), which is tagged as pointwise
    if str(func._schema.arguments[0].type) != "List[Tensor]":
        is_elementwise = name in _ELEMENTWISE or torch.Tag.pointwise in func.tags
        return Kind.ELEMENTWISE if is_elementwise else Kind.OTHER
    single = name.removeprefix("_foreach_")
    return Kind.BATCHED if single in _ELEMENTWISE or _is_pointwise(single) else Kind.OTHER


def _is_composite(func: OpOverload) -> bool:
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _is_pointwise(name: str) -> bool:
    """Whether each tensor-valued overload of that name is; those of max() also reduce."""
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or name in ("max", "min"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
