"""Batches of any structure: checking them, and cutting them along dim 0."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch

from . import exchange

_IF_MODEL_PARALLEL = "If the model is model-parallel, say with data_parallel= who splits the batch."


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns `value` with `change` applied to whatever is not a container."""
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = _map(change, item)
        return result
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_map(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**_map(change, vars(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _map(change, getattr(value, field.name)))
        return record
    return change(value)


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    def on_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return change(leaf.detach()).requires_grad_(leaf.requires_grad)

    return _map(on_leaf, batch)


def leaves(batch: Any) -> list[Any]:
    """Returns whatever in `batch` is not a container."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    _map(note, batch)
    return found


def outline(batch: Any) -> str:
    """Describes what must be the same on each rank: everything but the tensors' values."""

    def describe(leaf: Any) -> str:
        if isinstance(leaf, torch.Tensor):
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
        return repr(leaf) if isinstance(leaf, (int, float, str)) else type(leaf).__name__

    return ", ".join(describe(leaf) for leaf in leaves(batch))


def check(batches: list[Any], slices: int, accumulate: int) -> None:
    """Raises unless the batches make whole steps, and each can be cut into equal slices."""
    if not batches:
        raise ValueError("batches is empty, so nothing would be compared. Give at least one.")
    if len(batches) % accumulate:
        raise ValueError(
            f"{len(batches)} batches do not make whole steps of accumulate={accumulate}, so the "
            f"last would go unchecked. Give a multiple of {accumulate}."
        )
    for index, batch in enumerate(batches):
        sizes = {len(t) for t in leaves(batch) if isinstance(t, torch.Tensor) and t.dim()}
        if not sizes:
            raise ValueError(
                f"batches[{index}] ({type(batch).__name__}) has no tensor with a dim 0 to split "
                "among the ranks. Give a list of batches, each a tensor or a tuple, list, dict "
                "or dataclass of tensors."
            )
        if len(sizes) > 1:
            raise ValueError(
                f"The tensors of batches[{index}] disagree on the number of samples: "
                f"{outline(batch)}. Each is split along dim 0, so put the samples there, and let "
                "loss_fn close over a tensor that all samples share."
            )
        (size,) = sizes
        if not size or size % slices:
            raise ValueError(
                f"batches[{index}] has {size} samples, which {slices} ranks cannot share "
                "equally, and the mean of unequal slices' losses is not the batch's loss. "
                f"Use a positive multiple of {slices}. {_IF_MODEL_PARALLEL}"
            )


def require_varied(batches: list[Any], slices: int) -> None:
    """Raises if all slices are alike, since ranks then agree without communicating. Collective."""

    def varies(tensor: torch.Tensor) -> bool:
        first, *others = tensor.to_dense().chunk(slices)
        return not all(torch.equal(first, other) for other in others)

    tensors = (t for t in leaves(batches) if isinstance(t, torch.Tensor) and t.dim())
    if slices > 1 and not exchange.gather(any(map(varies, tensors)))[0]:
        raise ValueError(
            "Every rank would get the same samples, so even a wrapper that never reduces would "
            "pass. Give batches whose samples differ, such as from torch.randn. "
            + _IF_MODEL_PARALLEL
        )


def of_rank_zero(batch: Any) -> Any:
    """Returns the batch with the values that it has on rank 0. Collective."""
    return _map_tensors(exchange.from_rank, batch)


def cut(batch: Any, index: int = 0, parts: int = 1) -> Any:
    """Returns one of `parts` equal slices. It is a copy, since a model may write to its input."""

    def part(tensor: torch.Tensor) -> torch.Tensor:
        if parts == 1 or not tensor.dim():
            return tensor.clone()
        size = len(tensor) // parts
        if tensor.is_sparse:
            return tensor.narrow_copy(0, index * size, size)
        return tensor.narrow(0, index * size, size).clone()

    return _map_tensors(part, batch)
