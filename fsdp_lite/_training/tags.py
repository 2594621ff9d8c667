"""What is known of a value that comes from a shard."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from .groups import Groups, collective_count

TAG = "_fsdp_lite_tag"  # the attribute of a tensor that holds its Tag
SAVED_KEY = "_fsdp_lite_cut"  # on the plain tensor that a shard is pickled as


@dataclass(eq=False)
class Cut:
    """How one parameter is split. Shards with equal keys hold the same elements."""

    shape: tuple[int, ...]  # of the whole
    key: tuple[Any, ...]
    groups: Groups
    name: str = ""
    strict: bool = False  # an ambiguous use of its shards is an error


class Role(enum.Enum):
    PARAMETER = enum.auto()
    GRADIENT = enum.auto()
    DERIVED = enum.auto()  # computed element by element from a shard
    FLAT = enum.auto()  # this rank's own elements, no longer standing for a parameter
    SUM = enum.auto()  # a sum, norm or the like of this rank's elements alone
    EXTREME = enum.auto()  # their max(), any() or the like, which can serve as a local scale


IN_MODEL = (Role.PARAMETER, Role.GRADIENT)
SHARDS = (*IN_MODEL, Role.DERIVED)
REDUCED = (Role.SUM, Role.EXTREME)


class Tag(NamedTuple):
    cut: Cut
    role: Role
    flaw: str = ""  # why the value is not the plain one, and so must stay out of the model
    exchanges: object = None  # a reduction is local until the next exchange, which may complete it


class Exchanges:
    """Counts what this rank has sent to others."""

    seen = 0  # calls of torch.distributed on our tensors, since groups do not count every kind

    @classmethod
    def count(cls) -> object:
        return cls.seen, collective_count()


def tag_of(value: object) -> Tag | None:
    tag: Tag | None = getattr(value, TAG, None)
    if tag and tag.role in REDUCED and tag.exchanges != Exchanges.count():
        return None
    return tag


class LocalNumber(float):
    """A sum of this rank's elements that an optimizer has read, or arithmetic on one."""

    @classmethod
    def of(cls, value: Any, tag: Tag) -> Any:
        if type(value) is float:
            value = cls(value)
            setattr(value, TAG, tag)
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)


def _keep_tag(name: str) -> None:
    def method(self: LocalNumber, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        tag = next(filter(None, (tag_of(x) for x in (self, *other) if isinstance(x, float))), None)
        return LocalNumber.of(result, tag) if tag else result

    setattr(LocalNumber, name, method)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _keep_tag(f"__{_name}__")
    _keep_tag(f"__r{_name}__")
_keep_tag("__neg__")
_keep_tag("__abs__")
