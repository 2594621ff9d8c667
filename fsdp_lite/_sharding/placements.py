"""The words that users describe a layout with. None of them needs a process group."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


def as_int(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {value!r}")


@dataclass(frozen=True, repr=False)
class Shard:
    """The ranks along this mesh dim each hold one chunk of tensor dim `dim`."""

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_int(self.dim, "the dim of Shard"))

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Replicate:
    """The ranks along this mesh dim hold equal values."""


@dataclass(frozen=True)
class Partial:
    """The ranks along this mesh dim each hold one term of a sum."""


Placement = Shard | Replicate | Partial
REPLICATE = Replicate()
PARTIAL = Partial()


def as_placements(placements: Any) -> tuple[Placement, ...]:
    if isinstance(placements, str) or not isinstance(placements, Sequence):
        example = placements if isinstance(placements, Placement) else Shard(0)
        raise TypeError(
            f"placements must be a list with one entry per mesh dim, such as [{example}], "
            f"not {placements!r}"
        )
    for placement in placements:
        if not isinstance(placement, Placement):
            raise TypeError(
                f"{placement!r} is not a placement: use fsdp_lite's Shard(dim), Replicate() "
                "or Partial()"
            )
    return tuple(placements)


@dataclass(frozen=True, init=False, repr=False)
class ProcessMesh:
    """Ranks of the default group in a grid: `[0, 1]`, or `[[0, 1], [2, 3]]`."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]  # in row-major order

    def __init__(self, ranks: Iterable[Any]) -> None:
        shape, flat = _flatten(ranks.tolist() if hasattr(ranks, "tolist") else ranks)
        if not shape:
            raise TypeError(f"ProcessMesh takes a list of ranks, such as [0, 1], not {ranks!r}")
        _check_ranks(flat, "ProcessMesh")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "ranks", flat)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        rows: list[Any] = list(self.ranks)
        for size in reversed(self.shape[1:]):
            rows = [rows[start : start + size] for start in range(0, len(rows), size)]
        return f"ProcessMesh({rows})"


def _flatten(nested: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(nested, str) or not isinstance(nested, Iterable):
        return (), (as_int(nested, "a rank of ProcessMesh"),)
    rows = [_flatten(row.tolist() if hasattr(row, "tolist") else row) for row in nested]
    if not rows:
        raise ValueError("ProcessMesh needs at least one rank in every row")
    if len({shape for shape, _ in rows}) > 1:
        raise ValueError(f"the rows of ProcessMesh must have equal lengths, unlike {nested!r}")
    return (len(rows), *rows[0][0]), tuple(rank for _, ranks in rows for rank in ranks)


def _check_ranks(ranks: Sequence[int], owner: str) -> None:
    seen = set()
    for rank in ranks:
        if rank < 0:
            raise ValueError(f"{owner} names rank {rank}, but ranks start at 0")
        if rank in seen:
            raise ValueError(f"{owner} names rank {rank} twice, but a rank holds one shard")
        seen.add(rank)


_RANK_AND_DEVICE = re.compile(r"rank:([0-9]+)(?:/(.+))?")


@dataclass(frozen=True, init=False, repr=False)
class ChunkShardingSpec:
    """Chunk i of tensor dim `dim` lives at `placements[i]`, such as `"rank:0/cuda:0"`."""

    dim: int
    placements: tuple[str, ...]

    def __init__(self, dim: int, placements: Iterable[str]) -> None:
        if isinstance(placements, str) or not isinstance(placements, Iterable):
            raise TypeError(
                f'placements must be a list such as ["rank:0/cpu", "rank:1/cpu"], '
                f"not {placements!r}"
            )
        homes = [parse_placement(placement) for placement in placements]
        if not homes:
            raise ValueError("ChunkShardingSpec needs at least one placement")
        _check_ranks([rank for rank, _ in homes], "ChunkShardingSpec")
        kinds = sorted({device.type for _, device in homes})
        if len(kinds) > 1:
            raise ValueError(
                f"ChunkShardingSpec mixes {' and '.join(kinds)} placements, but a collective "
                "needs one kind of device on all ranks"
            )
        object.__setattr__(self, "dim", as_int(dim, "the dim of ChunkShardingSpec"))
        object.__setattr__(self, "placements", tuple(f"rank:{r}/{d}" for r, d in homes))

    def __repr__(self) -> str:
        return f"ChunkShardingSpec(dim={self.dim}, placements={list(self.placements)})"


def parse_placement(text: Any) -> tuple[int, torch.device]:
    problem = f'malformed placement {text!r}: write "rank:0/cpu" or "rank:0/cuda:0"'
    if not isinstance(text, str):
        raise TypeError(problem)
    match = _RANK_AND_DEVICE.fullmatch(re.sub(r"\s*([:/])\s*", r"\1", text.strip().lower()))
    if match is None:
        raise ValueError(problem)
    try:
        return int(match[1]), torch.device(match[2] or "cpu")
    except RuntimeError:
        raise ValueError(f"{problem} ({match[2]!r} is not a device)") from None
