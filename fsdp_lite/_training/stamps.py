"""Records in an optimizer's saved state which shards it is for, and checks that after a load."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch.optim import Optimizer

from . import order
from .flat import Flat, home_of
from .guards import unguarded
from .shard_errors import ambiguous
from .shard_tensor import ShardTensor
from .tags import SHARDS, Cut, tag_of

Group = dict[str, Any]

# In a saved parameter group, because torch carries those into whichever optimizer loads the state.
STAMP = "fsdp_lite_shards"
# State of torch's optimizers that is one number per parameter, not per element.
SCALARS = ("step", "mu_product", "eta", "mu")

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev")  # one for each class
_VALUES = ", values "  # in a stamp, between the layout and a digest of the state
_ADVICE = (
    "Under FSDP, optimizer.state_dict() has only one rank's shards. Use save_checkpoint() and "
    "load_checkpoint(), or let each rank save and load a file of its own."
)


def is_torchs(optimizer: Optimizer) -> bool:
    return _is_torchs(type(optimizer))


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim.")


def stamp_state(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """A hook for `state_dict()`."""
    with unguarded():
        for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=False):
            if any(_tensors_of(optimizer, parameter) for parameter in _cuts_in(group)):
                saved.setdefault(STAMP, f"{_layout(group)}{_VALUES}{_digest(optimizer, group)}")


def adopt_state(optimizer: Optimizer) -> None:
    """Refuses the state of other shards, and cuts that of whole parameters to this rank's."""
    with unguarded():
        if any(STAMP in group for group in optimizer.param_groups):
            _check_stamps(optimizer)
        # Only for torch's optimizers and their subclasses is the state known to be elementwise.
        if any(_is_torchs(base) and base is not Optimizer for base in type(optimizer).mro()):
            for group in optimizer.param_groups:
                for parameter in _cuts_in(group):
                    if home := home_of(parameter):
                        _fit(optimizer, parameter, *home)


def _cuts_in(group: Group) -> dict[torch.Tensor, Cut]:
    """Of its shards, which may be copies of the model's, as master weights are."""
    tags = ((parameter, tag_of(parameter)) for parameter in group["params"])
    return {parameter: tag.cut for parameter, tag in tags if tag and tag.role in SHARDS}


def _fit(optimizer: Optimizer, parameter: torch.Tensor, flat: Flat, index: int) -> None:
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
    cuts = [cut for group in optimizer.param_groups for cut in _cuts_in(group).values()]
    problem, refuses = "", False
    for group in optimizer.param_groups:
        layout, _, digest = group.get(STAMP, "").partition(_VALUES)
        if not refuses and layout not in ("", _layout(group)) and _has_shards(optimizer, group):
            problem = f"is for {layout}, but this rank holds {_layout(group)}"
            refuses = digest == _digest(optimizer, group) or any(cut.strict for cut in cuts)
    # The rank that saved the state should stop too, or it would wait for the others.
    for ranks in dict.fromkeys(ranks for cut in cuts for ranks in cut.groups.both):
        refuses = order.any_refuses(ranks, refuses)
    if refuses:
        problem = problem or "on another rank is for shards that it does not hold"
        raise RuntimeError(f"the optimizer state that was loaded {problem}. {_ADVICE}")
    if problem and cuts:
        ambiguous(
            cuts[0],
            f"the optimizer state that was loaded {problem}, and has changed since it was saved. "
            f"If you cut it for these ranks, delete {STAMP!r} from its param_groups. {_ADVICE}",
        )


def _tensors_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    state = getattr(optimizer, "state", {}).get(parameter)  # a wrapper may have none
    return {
        field: value
        for field, value in (state.items() if isinstance(state, dict) else ())
        if isinstance(value, torch.Tensor) and value.dim() and field not in SCALARS
    }


def _has_shards(optimizer: Optimizer, group: Group) -> bool:
    """Whether some of the state is not that of a whole parameter."""
    wholes = {parameter: cut.shape for parameter, cut in _cuts_in(group).items()}
    return any(
        value.shape != wholes.get(parameter, parameter.shape)
        for parameter in group["params"]
        for value in _tensors_of(optimizer, parameter).values()
    )


def _layout(group: Group) -> str:
    cuts = list(_cuts_in(group).values())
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
