"""Records in an optimizer's saved state which shards it is for, and checks that after a load."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import _collectives
from . import order
from .flat import Flat, home_of
from .guards import unguarded
from .shard_errors import ambiguous
from .shard_tensor import ShardTensor

Group = dict[str, Any]

# In a saved parameter group, because torch carries those into whichever optimizer loads the state.
STAMP = "fsdp_lite_shards"
# State of torch's optimizers that is one number per parameter, not per element.
SCALARS = ("step", "mu_product", "eta", "mu")

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev")  # one for each class
_VALUES = ", values "  # in a stamp, between the layout and a digest of the state
_RESUMING = order.Step(
    "resume", "has loaded an optimizer's state", "optimizer.load_state_dict()", routine=False
)
_ADVICE = (
    "Under FSDP, optimizer.state_dict() has only one rank's shards. Use save_checkpoint() and "
    "load_checkpoint(), or let each rank save and load a file of its own."
)


def is_torchs(optimizer: Optimizer) -> bool:
    return _is_torchs(type(optimizer))


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim.")


def sharded_in(group: Group) -> Iterator[tuple[nn.Parameter, Flat, int]]:
    for parameter in group["params"]:
        if (home := home_of(parameter)) and home[0].sharded:
            yield parameter, *home


def stamp_state(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """A hook for `state_dict()`. All ranks stamp or none, as all must check a stamp together."""
    if is_torchs(optimizer) and not optimizer.state:
        return
    with unguarded():
        for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=False):
            if any(sharded_in(group)):
                saved.setdefault(STAMP, f"{_layout(group)}{_VALUES}{_digest(optimizer, group)}")


def adopt_state(optimizer: Optimizer) -> None:
    """Refuses the state of other shards, and cuts that of whole parameters to this rank's.

    If the state has a stamp, every rank must call this.
    """
    with unguarded():
        if any(STAMP in group for group in optimizer.param_groups):
            _check_stamps(optimizer)
        for group in optimizer.param_groups:
            group.pop(STAMP, None)
            for parameter, flat, index in sharded_in(group):
                _fit(optimizer, parameter, flat, index)


def _fit(optimizer: Optimizer, parameter: nn.Parameter, flat: Flat, index: int) -> None:
    """Only for torch's optimizers and their subclasses, whose state is known to be elementwise."""
    if not any(_is_torchs(base) and base is not Optimizer for base in type(optimizer).mro()):
        return
    for field, value in _tensors_of(optimizer, parameter).items():
        if value.shape == parameter.shape:
            continue
        if value.shape == flat.places[index].shape:
            optimizer.state[parameter][field] = flat.cut(value, index).clone()
        elif field in _MOMENTS and is_torchs(optimizer):
            raise RuntimeError(
                f"the optimizer's {field!r} for {flat.names[index]!r} has {value.numel()} "
                f"elements, but this rank's shard has {parameter.numel()}. {_ADVICE}"
            )


def _check_stamps(optimizer: Optimizer) -> None:
    """A stamp of other shards proves nothing alone, since a program may cut state anew itself."""
    problem, verdict = "on another rank is for shards that it does not hold", 0
    for group in optimizer.param_groups:
        layout, _, digest = group.get(STAMP, "").partition(_VALUES)
        if verdict < 2 and layout not in ("", _layout(group)) and _has_shards(optimizer, group):
            problem = f"is for {layout}, but this rank holds {_layout(group)}"
            verdict = 2 if digest == _digest(optimizer, group) else 1
    flats = [flat for group in optimizer.param_groups for _, flat, _ in sharded_in(group)]
    if flats:  # the rank that saved the state must stop too, or it would wait for the others
        worst = torch.full((1,), verdict, device=flats[0].chunk.device)
        for ranks in dict.fromkeys(ranks for flat in flats for ranks in flat.groups.both):
            vote = functools.partial(_collectives.all_reduce, worst, ranks, dist.ReduceOp.MAX)
            order.start(ranks, _RESUMING, vote).wait()
        verdict = int(worst)
    if verdict == 2:
        raise RuntimeError(f"the optimizer state that was loaded {problem}. {_ADVICE}")
    if verdict and flats:
        ambiguous(
            flats[0].cuts[0],
            f"the optimizer state that was loaded {problem}, but has changed since it was saved. "
            f"If you cut it for these ranks, delete {STAMP!r} from its param_groups. {_ADVICE}",
        )


def _tensors_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        field: value
        for field, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, torch.Tensor) and value.dim() and field not in SCALARS
    }


def _has_shards(optimizer: Optimizer, group: Group) -> bool:
    """Whether some of the state is not that of a whole parameter."""
    wholes = {parameter: flat.places[index].shape for parameter, flat, index in sharded_in(group)}
    return any(
        value.shape != wholes.get(parameter, parameter.shape)
        for parameter in group["params"]
        for value in _tensors_of(optimizer, parameter).values()
    )


def _layout(group: Group) -> str:
    cuts = [flat.cuts[index] for _, flat, index in sharded_in(group)]
    if not cuts:
        return "whole parameters"
    digest = zlib.crc32(repr([cut.key for cut in cuts]).encode())
    groups = cuts[0].groups
    return f"shard {groups.shard_index} of {groups.shard_count} (layout {digest:08x})"


def _digest(optimizer: Optimizer, group: Group) -> str:
    """Of a few elements of each tensor, rounded so that a cast on loading changes nothing."""
    samples = [
        value[:: max(len(value) // 4, 1)].real.to("cpu", torch.bfloat16).tolist()
        for parameter in group["params"]
        for _, value in sorted(_tensors_of(optimizer, parameter).items(), key=lambda x: str(x[0]))
        if type(value) in (torch.Tensor, ShardTensor) and value.dim() == 1 and not value.is_sparse
    ]
    return f"{zlib.crc32(repr(samples).encode()):08x}"
