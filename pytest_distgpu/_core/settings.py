"""The options, and how a value that a user typed becomes one."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import BadInput

DEVICES = ("auto", "cpu", "cuda")
MOST_SIMULATED_GPUS = 64
BACKENDS = ("gloo", "nccl", "cpu:gloo,cuda:nccl")
_FOREVER = 1e9  # seconds; a longer timeout is no limit
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """The options of one run, from the command line and the ini file."""

    device: str = "auto"
    missing_gpu: str = "skip"
    backend: str | None = None
    timeout: float | None = None
    start: str = "auto"
    no_check: bool = False
    strict: bool = False
    jitter: int | None = None
    reuse: bool = False
    debug: bool = False
    gpu_memory: int = 80 * 2**30  # bytes of each simulated GPU
    allow_races_in: tuple[str, ...] = ()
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
# The summary lines of the test that pytest is running, to which run() and run_script() add.
summary_lines: list[str] | None = None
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


def gpu_count(what: str, value: object) -> int:
    """A number of simulated GPUs, as an int or as its text."""
    text = str(value).strip()
    if not (text.isdecimal() and 1 <= int(text) <= MOST_SIMULATED_GPUS):
        raise BadInput(
            f"{what} is {value!r}: use a count from 1 to {MOST_SIMULATED_GPUS}, such as 8"
        )
    return int(text)


def names(what: str, value: object) -> tuple[str, ...]:
    parts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise BadInput(f"{what} is {value!r}: use names, separated by spaces, commas or lines")
    return tuple(re.findall(r"[^\s,]+", " ".join(parts)))


def modules(what: str, value: object) -> tuple[str, ...]:
    found = names(what, value)
    for name in found:
        if not all(part.isidentifier() for part in name.split(".")):
            raise BadInput(f"{what} has {name!r}: use names as in `import`, such as my_package.io")
    return found


def seconds(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise BadInput(f"{what} is {value!r}: use a number of seconds above 0, such as 60, or inf")
    return math.inf if value > _FOREVER else float(value)


def byte_size(what: str, value: object) -> int:
    """A number of bytes, or a text such as "24GiB" or "512 mb". A GB is 10**9, a GiB 2**30."""
    size = 0
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(min(float(number) * (1024 if binary else 1000) ** power, 2**63))
    elif isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf:
        size = int(value)
    if not 0 < size < 2**63:
        raise BadInput(
            f"{what} is {value!r}: use a number of bytes above 0, or a size with a unit, "
            "such as 24GiB or 512MB"
        )
    return size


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
    strict: bool | None = None
    nodes: int | tuple[int, ...] | None = None
    expect_crash: tuple[int, ...] = ()
    gpu_memory: int | None = None

    def ranks_per_node(self, size: int) -> tuple[int, ...]:
        """The nodes that `size` ranks are to play, if any. Raises BadInput if they do not fit."""
        if isinstance(self.nodes, int):
            if size % self.nodes:
                raise BadInput(
                    f"nodes={self.nodes} does not divide {size} ranks: use a count that does, "
                    "or a tuple of ranks per node, as in nodes=(3, 1) for 4 ranks"
                )
            return (size // self.nodes,) * self.nodes
        if self.nodes and sum(self.nodes) != size:
            raise BadInput(
                f"nodes={self.nodes} holds {sum(self.nodes)} ranks, but the world has {size}: "
                "make them agree"
            )
        return self.nodes or ()

    def crashing_ranks(self, size: int) -> frozenset[int]:
        """The ranks that must die. Raises BadInput for one that is not among `size`."""
        if outside := [rank for rank in self.expect_crash if not 0 <= rank < size]:
            raise BadInput(
                f"expect_crash names rank {outside[0]}, which a world of {size} does not have: "
                f"use ranks from 0 to {size - 1}"
            )
        return frozenset(self.expect_crash)


def _nodes(what: str, value: object) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(count(f"a node's size in {what}", ranks) for ranks in value)
    return count(what, value)


def _ranks(what: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple | set | frozenset | range):
        with contextlib.suppress(TypeError):
            if not any(isinstance(rank, bool) for rank in value):
                return tuple(map(operator.index, value))
    raise BadInput(f"{what} is {value!r}: use a list of ranks, such as {what}=[1]")


def keywords(**given: object) -> Keywords:
    readers: dict[str, Callable[[str, object], Any]] = {
        "backend": functools.partial(choice, choices=BACKENDS),
        "device": functools.partial(choice, choices=DEVICES),
        "timeout": seconds,
        "check": flag,
        "strict": flag,
        "nodes": _nodes,
        "expect_crash": _ranks,
        "gpu_memory": byte_size,
    }
    if unknown := sorted(given.keys() - readers.keys()):
        raise BadInput(f"the keyword {unknown[0]!r} is unknown: use {', '.join(readers)}")
    if given.get("strict") is True and given.get("check") is False:
        raise BadInput("strict=True needs the collective check: drop it, or drop check=False")
    return Keywords(**{k: readers[k](k, value) for k, value in given.items() if value is not None})


def world_sizes(what: str, value: object, settings: Settings) -> list[int]:
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise BadInput(f"{what} is missing: give one, as in world_size(2)")
    return list(dict.fromkeys(world_size(what, one, settings) for one in values))
