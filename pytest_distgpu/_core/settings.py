"""The options, and how a value that a user typed becomes one."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import BadInput

DEVICES = ("auto", "cpu", "cuda")
BACKENDS = ("gloo", "nccl", "cpu:gloo,cuda:nccl")


@dataclass(frozen=True)
class Settings:
    """The options of one run, from the command line and the ini file."""

    device: str = "auto"
    missing_gpu: str = "skip"
    timeout: float | None = None
    start: str = "auto"
    no_check: bool = False
    jitter: int | None = None
    reuse: bool = False
    debug: bool = False
    world_size: int = 2
    max_world_size: int = 64
    tmp_path: str = "shared"
    preload: tuple[str, ...] = ()
    per_rank: tuple[str, ...] = ()
    once: tuple[str, ...] = ()
    claim_marks: bool = False
    modes: dict[str, Any] = field(default_factory=dict)  # the value of each mode that is on

    @property
    def seconds(self) -> float:
        return self.timeout or 300.0


# The innermost pytest run's settings are the defaults of run() and run_script().
active: list[Settings] = [Settings()]
# Called when a pytest run ends, by modules that keep processes which were started for it.
at_end_of_run: list[Callable[[], None]] = []


def choice(what: str, value: object, choices: Sequence[str]) -> str:
    word = "".join(value.split()).lower() if isinstance(value, str) else value
    if word not in choices:
        raise BadInput(f"{what} is {value!r}: use one of {', '.join(map(repr, choices))}")
    return str(word)


def count(what: str, value: Any) -> int:
    """A positive integer given in Python, where "2", 2.0 and True are mistakes."""
    try:
        number = 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = 0
    if number < 1:
        raise BadInput(f"{what} is {value!r}: use an int of 1 or more, such as 2")
    return number


def world_size(what: str, value: object, settings: Settings) -> int:
    size = count(what, value)
    if size > settings.max_world_size:
        raise BadInput(
            f"{what} is {size}, above the limit of {settings.max_world_size}: "
            "use fewer ranks, or raise the ini option distgpu_max_world_size"
        )
    return size


def seconds(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise BadInput(f"{what} is {value!r}: use a number of seconds above 0, such as 60")
    return float(value)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"{what} is {value!r}: use True or False")
    return value


@dataclass(frozen=True)
class Keywords:
    """Those of the `world_size` mark, `run()` and `run_script()`. None is the default."""

    backend: str | None = None
    device: str | None = None
    timeout: float | None = None
    check: bool | None = None


def keywords(**given: object) -> Keywords:
    readers: dict[str, Callable[[str, object], Any]] = {
        "backend": functools.partial(choice, choices=BACKENDS),
        "device": functools.partial(choice, choices=DEVICES),
        "timeout": seconds,
        "check": flag,
    }
    if unknown := sorted(given.keys() - readers.keys()):
        raise BadInput(f"the keyword {unknown[0]!r} is unknown: use {', '.join(readers)}")
    return Keywords(**{k: readers[k](k, value) for k, value in given.items() if value is not None})


def world_sizes(what: str, value: object, settings: Settings) -> list[int]:
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise BadInput(f"{what} is missing: give one, as in world_size(2)")
    return list(dict.fromkeys(world_size(what, one, settings) for one in values))
