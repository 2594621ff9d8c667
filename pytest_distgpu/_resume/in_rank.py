"""What each rank of each run does: it calls the job, and takes its result apart.

Hundreds of ranks import this module, so it imports little.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .._rank import seeds
from .._rank.group import Comms

if TYPE_CHECKING:
    from .subscribing import Subscription

# The leaves of a rank's result, by their paths: {"result['model']['bias']": tensor(...)}
Leaves = dict[str, object]


def call_job(
    comms: Comms,
    train: Callable[..., object],
    args: tuple[object, ...],
    directory: str,
    subscription: Subscription | None,
    reseed: bool,
) -> tuple[Leaves, int]:
    """Returns the leaves of what `train` returns, and how many nodes autograd built meanwhile."""
    __tracebackhide__ = True
    if reseed:
        seeds.seed(f"another start of rank {comms.rank}")
    if subscription:
        from .subscribing import subscribe

        subscribe(subscription, comms.rank)
    before = _graph_nodes()
    result = train(comms, Path(directory), *args)
    nodes = _graph_nodes() - before
    return dict(flatten(result)), nodes


def _graph_nodes() -> int:
    """Returns the count that autograd numbers this thread's nodes by (ATen/SequenceNumber.h)."""
    return torch._C._autograd._get_sequence_nr()


def flatten(value: object, path: str = "result") -> Iterator[tuple[str, object]]:
    """Yields the leaves with their paths. Tensors become plain ones on the CPU, and None goes."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        yield from _flatten_tensor(value, path)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from flatten(part, f"{path}[{key!r}]")
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        for index, part in enumerate(value):
            yield from flatten(part, f"{path}[{index}]")
    elif callable(state_dict := getattr(value, "state_dict", None)):
        yield from flatten(state_dict(), f"{path}.state_dict()")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from flatten(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, torch.Generator):
        yield f"{path}.get_state()", value.get_state()
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.ndim and value.dtype.kind in "biufc":
            yield path, torch.from_numpy(value.copy())
        else:
            yield from flatten(value.tolist(), path)
    elif value is not None:
        yield path, value


def _flatten_tensor(tensor: torch.Tensor, path: str) -> Iterator[tuple[str, object]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield path, tensor.detach().to_dense().cpu().clone().as_subclass(torch.Tensor)
        return
    # A wrapper such as DTensor. Its inner tensors are this rank's part, and need no collective.
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from _flatten_tensor(inner, f"{path}.{name}")
