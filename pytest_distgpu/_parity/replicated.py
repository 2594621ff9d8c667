"""assert_replicated. The ranks exchange digests, and a tensor only once it is known to differ."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from . import exchange
from .report import name_ranks, name_some
from .wrappers import is_dtensor

__tracebackhide__ = True

_PLAIN = (numbers.Number, str, bytes, type(None), enum.Enum, os.PathLike, torch.dtype, range)
_CHUNK_BYTES = 1 << 24  # hashed at a time, so that a large tensor is never copied whole
_LONGEST_TEXT = 80


class _Entry(NamedTuple):
    """What a rank tells the others about one leaf of its value."""

    text: str  # a tensor's dtype and shape, or a plain value itself
    digest: str
    shard: str = ""  # which shard of a DTensor it is; only like shards are compared


_ABSENT = _Entry("absent", "")


def assert_replicated(value: object, group: dist.ProcessGroup | None = None) -> None:
    """Asserts that `value` is bit for bit the same on all ranks. Call it on each of them.

    NaNs in the same place are equal, and devices are not compared. Its own communication is left
    out of `record_collectives()` and of the last calls in a report.

    Args:
        value: A tensor, a module (its parameters and buffers), an optimizer (its state and
            settings), anything else with a `state_dict()`, a plain value such as a number, or
            any nest of these.
        group: The ranks to compare. The default is all of them.

    Raises:
        AssertionError: On every rank of the group, naming the first key that differs, and the
            ranks that differ from the majority.
    """
    ranks = exchange.members(group, "assert_replicated")
    leaves: dict[str, Any] = {}
    own: dict[str, _Entry] | str
    try:
        for key, leaf in _leaves(value, "value"):
            while key in leaves:  # a mapping's keys may differ and still print alike
                key += "'"
            leaves[key] = leaf
        own = {key: _entry(key, leaf) for key, leaf in leaves.items()}
    except TypeError as error:
        own = str(error)

    by_rank = {}
    for rank, sent in zip(ranks, exchange.gather(own, group), strict=True):
        if isinstance(sent, str):
            raise TypeError(f"On rank {rank}, {sent}")
        by_rank[rank] = {key: _Entry(*entry) for key, entry in sent.items()}
    differing = {
        key: sides
        for key in dict.fromkeys(key for entries in by_rank.values() for key in entries)
        if (sides := _sides({rank: found.get(key, _ABSENT) for rank, found in by_rank.items()}))
    }
    if not differing:
        return

    (key, (usual, *unusual)), *others = differing.items()
    odd = sorted(rank for side in unusual for rank in side)
    lines = [f"{key} is not replicated: it differs on {name_ranks(odd)} from {name_ranks(usual)}"]
    texts = {rank: entries.get(key, _ABSENT).text for rank, entries in by_rank.items()}
    if len(set(texts.values())) == 1 and exchange.gather(torch.is_tensor(leaves[key]), group)[0]:
        lines.append(_tensor_difference(_local(leaves[key]), usual[0], odd[0], group))
    else:
        lines += [f"  {name_ranks(side)}: {texts[side[0]]}" for side in [*unusual, usual]]
    if others:
        count = f"{len(others)} more {'differ' if len(others) > 1 else 'differs'}"
        lines.append(f"  {count}: {name_some([key for key, _ in others], quote=False)}")
    raise AssertionError("\n".join(lines))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields each tensor and plain value in `value`, with the expression that leads to it."""
    children: list[tuple[str, Any]]
    if isinstance(value, (torch.Tensor, *_PLAIN)):
        yield key, value
        return
    if isinstance(value, nn.Module):
        # Not state_dict(), which leaves some buffers out and may gather or broadcast.
        named = [
            *value.named_parameters(remove_duplicate=False),
            *value.named_buffers(remove_duplicate=False),
        ]
        children = [(f".{name}", tensor) for name, tensor in named]
    elif isinstance(value, torch.optim.Optimizer):
        parameters = [p for group in value.param_groups for p in group["params"]]
        state = {index: value.state[p] for index, p in enumerate(parameters) if value.state.get(p)}
        groups = [{**group, "params": len(group["params"])} for group in value.param_groups]
        children = [(".state", state), (".param_groups", groups)]
    elif isinstance(value, type):
        raise TypeError(f"{key} is the class {value.__name__}. Pass an instance of it.")
    elif hasattr(value, "state_dict"):
        children = [(".state_dict()", value.state_dict())]
    elif isinstance(value, Mapping):
        children = [(f"[{name!r}]", item) for name, item in value.items()]
    elif isinstance(value, Set) and all(isinstance(item, _PLAIN) for item in value):
        children = [("", str(sorted(map(repr, value))))]
    elif isinstance(value, SimpleNamespace):
        children = [(f".{name}", item) for name, item in vars(value).items()]
    elif dataclasses.is_dataclass(value):
        children = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    elif hasattr(value, "__array__"):
        children = [("", torch.as_tensor(value.__array__().copy()))]
    elif isinstance(value, torch.device):
        children = [("", value.type)]
    elif isinstance(value, (Sequence, Iterator, type({}.values()))):
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        raise TypeError(
            f"{key} is a {type(value).__name__}, which assert_replicated cannot compare. Pass the "
            "tensors or plain values in it."
        )
    for suffix, child in children:
        yield from _leaves(child, key + suffix)


def _entry(key: str, leaf: Any) -> _Entry:
    if not isinstance(leaf, torch.Tensor):
        text = repr(leaf)
        shown = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
        return _Entry(shown, hashlib.sha256(text.encode()).hexdigest())
    if nn.parameter.is_lazy(leaf) or leaf.is_meta:
        raise TypeError(f"{key} has no values yet. Build it on a real device, or run it once.")
    tensor, digest = _local(leaf), hashlib.sha256()
    for chunk in tensor.reshape(-1).split(_CHUNK_BYTES // tensor.element_size()):
        if len(chunk):
            buffer = bytearray(chunk.nbytes)
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(_bytes(chunk).flatten())
            digest.update(buffer)
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return _Entry(text, digest.hexdigest(), _shard(leaf) if is_dtensor(leaf) else "")


def _shard(dtensor: Any) -> str:
    """Returns this rank's place on those dimensions of the mesh that hold no copies."""
    places = zip(dtensor.placements, dtensor.device_mesh.get_coordinate() or (), strict=False)
    return ",".join(str(index) for placement, index in places if not placement.is_replicate())


def _local(tensor: Any) -> torch.Tensor:
    """Returns the values that this rank holds, as an ordinary dense tensor."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return (local.dequantize() if local.is_quantized else local.to_dense()).resolve_conj()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a row of bytes for each element, on the CPU, with every NaN made the same."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    real = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    rows = real.view(torch.uint8).view(-1, real.element_size())
    if real.is_floating_point():
        rows[real.isnan()] = 255
    return rows.view(-1, flat.element_size())


def _sides(by_rank: Mapping[int, _Entry]) -> list[list[int]]:
    """Groups ranks that should agree and do not by their values, the largest group first."""
    # Only ranks that all have a shard can be told apart by which one they have.
    sharded = all(entry.shard for entry in by_rank.values())
    by_shard: dict[str, dict[_Entry, list[int]]] = {}
    for rank, entry in by_rank.items():
        by_shard.setdefault(entry.shard * sharded, {}).setdefault(entry, []).append(rank)
    for sides in by_shard.values():
        if len(sides) > 1:
            return sorted(sides.values(), key=len, reverse=True)
    return []


def _tensor_difference(tensor: torch.Tensor, usual: int, odd: int, group: exchange.Group) -> str:
    """Says where the tensors of two ranks differ. Collective over the group."""
    expected, actual = (exchange.from_rank(tensor, rank, group).cpu() for rank in (usual, odd))
    wrong = (_bytes(actual) != _bytes(expected)).any(1).view(tensor.shape)
    if not wrong.any():
        return "  the ranks hold different shards of it"
    place = wrong.nonzero()[0].tolist()
    values = (
        f"{actual[tuple(place)].item()!r} on rank {odd}, "
        f"{expected[tuple(place)].item()!r} on rank {usual}"
    )
    if not place:
        return f"  {values}"
    return f"  {int(wrong.sum())} of {wrong.numel()} elements, the first at {place}: {values}"
