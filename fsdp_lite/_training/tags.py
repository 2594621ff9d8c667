"""What is known of a value that comes from a shard, and the errors that explain it."""

from __future__ import annotations

import enum
import logging
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

from .groups import Groups, collective_count

_SUMMON = "Do this inside `with FSDP.summon_full_params(model):`, on every rank."
_ALL_REDUCE = (
    "All-reduce it first, or compute it inside `with FSDP.summon_full_params(model):`. An "
    "optimizer that needs whole tensors needs NO_SHARD."
)


@dataclass(eq=False)
class Cut:
    """How one parameter is split. Shards with equal keys hold the same elements."""

    shape: tuple[int, ...]  # of the whole
    key: tuple[Any, ...]
    groups: Groups
    name: str = ""


class Role(enum.Enum):
    PARAMETER = enum.auto()
    GRADIENT = enum.auto()
    DERIVED = enum.auto()  # computed element by element from a shard
    FLAT = enum.auto()  # flattened, which is how a program asks for this rank's own elements
    REDUCED = enum.auto()  # a sum, norm or the like of this rank's elements alone


class Tag(NamedTuple):
    cut: Cut
    role: Role
    collectives: object = None  # REDUCED holds until the next collective, which may complete it


class LocalNumber(float):
    """A reduction of this rank's elements that an optimizer has read, or arithmetic on one."""

    tag: Tag

    @classmethod
    def of(cls, value: Any, tag: Tag) -> Any:
        if type(value) is float:
            value = cls(value)
            value.tag = tag
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)


def _keep_tag(name: str) -> None:
    def method(self: LocalNumber, *other: Any) -> Any:
        return LocalNumber.of(getattr(float, name)(self, *other), self.tag)

    setattr(LocalNumber, name, method)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _keep_tag(f"__{_name}__")
    _keep_tag(f"__r{_name}__")
_keep_tag("__neg__")
_keep_tag("__abs__")


class OptimizerStep:
    """The running step of an optimizer that is not known to be right on shards."""

    watched: str | None = None  # the name of its class
    _warned: ClassVar[set[str]] = set()

    @classmethod
    def read(cls, number: Any, tag: Tag) -> Any:
        """Warns too, since `float()` or `math.sqrt()` of a number leaves nothing to follow."""
        if cls.watched is None:
            return number
        if cls.watched not in cls._warned:
            cls._warned.add(cls.watched)
            logging.getLogger("fsdp_lite").warning(
                f"{cls.watched} reads a sum or norm of this rank's shard of {tag.cut.name!r} as a "
                "number. If it takes that for the whole tensor's, it needs NO_SHARD. Otherwise, "
                "give it the attribute `supports_flat_params = True`."
            )
        return LocalNumber.of(number, tag)


def as_derived(tag: Tag) -> Tag:
    return Tag(tag.cut, Role.DERIVED) if tag.role in (Role.PARAMETER, Role.GRADIENT) else tag


def as_reduced(tag: Tag) -> Tag:
    return Tag(tag.cut, Role.REDUCED, collective_count())


def refuse(what: str, cut: Cut, cause: Exception | None = None) -> NoReturn:
    __tracebackhide__ = True
    raise RuntimeError(
        f"{what} needs the whole of {cut.name!r}, of shape {cut.shape}, but outside forward FSDP "
        f"holds only this rank's shard of it. {_SUMMON} For this rank's own elements, flatten() it."
    ) from cause


def refuse_pair(one: Cut, other: Cut) -> NoReturn:
    __tracebackhide__ = True
    if one.shape != other.shape:
        refuse(f"combining it with {other.name!r} of shape {other.shape}", one)
    raise RuntimeError(
        f"the shards of {one.name!r} and {other.name!r} hold different elements. Two wrappings of "
        "a model line up only if their units, ranks, dtypes and frozen parameters are the same "
        "when they are wrapped, so wrap both alike and freeze afterwards. Or work inside "
        "FSDP.summon_full_params() of both."
    )


def refuse_reduction(tag: Tag) -> NoReturn:
    __tracebackhide__ = True
    raise RuntimeError(
        f"a sum, norm or other reduction of this rank's shard of {tag.cut.name!r} is used as if "
        f"it were that of the whole tensor. {_ALL_REDUCE}"
    )
