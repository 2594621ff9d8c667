"""Fits the state that an optimizer has loaded to its sharded parameters.

Three forms of state load:

pickled   FSDPTensors, each with the shard of the rank that saved it
whole     plain tensors of the parameters' shapes, as saved under DDP or by one process
flat      plain vectors with one rank's shards, as saved when parameters were flat. Their groups
          may have a *stamp*, which says which shards they are.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import optim
from torch.optim import Optimizer

from . import order
from .fsdp_tensor import FSDPTensor, Run

# All of their state is one number for each element, or one for the whole parameter.
ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)
SCALARS = ("step", "mu_product", "eta", "mu")  # the keys of the second kind
STAMP = "fsdp_lite_shards"

_ADVICE = (
    "Under FSDP, a saved optimizer.state_dict() has only one rank's shards. Use save_checkpoint() "
    "and load_checkpoint(), or let each rank save and load a file of its own."
)


class _Entry(NamedTuple):
    """One tensor of an optimizer's state."""

    parameter: torch.Tensor
    holder: Any  # the dict or list that it is in
    key: object
    value: torch.Tensor


def adopt_state(optimizer: Optimizer) -> None:
    """Shards the state like its parameters. If it is another rank's, raises and changes nothing."""
    groups = optimizer.param_groups
    entries = [entry for group in groups for entry in _entries(optimizer, group)]
    sharded = [entry for entry in entries if isinstance(entry.parameter, FSDPTensor)]
    is_stamped = any(STAMP in group for group in groups)
    is_flat = is_stamped or all(map(_has_shape_of_shard, sharded))
    problems = [_stamp_problem(optimizer, group) for group in groups]
    problems += [_problem(optimizer, entry) for entry in entries]
    problem = next(filter(None, problems), "")
    if problem or is_stamped or any(_is_pickled(entry.value) for entry in entries):
        _refuse_together(optimizer, problem)
    for parameter, holder, key, value in sharded:
        assert isinstance(parameter, FSDPTensor)
        cut = parameter._run.cut
        if type(optimizer) in ELEMENTWISE:  # all ranks must have loaded a state, and of one step
            cut.ledger.note([holder.get("step", 0)])
        if isinstance(value, FSDPTensor):
            if _is_pickled(value) and value._run.cut.lines_up_with(cut):
                value._run.join(cut)
            value._run.note_use()
        elif value.shape == parameter.shape:
            # A vector that one rank holds all of may be its flat shard, which the others lack.
            may_be_flat = value.shape == (cut.edges.head,)
            shard = cut.take(value) if may_be_flat else cut.take_loaded(value)
            holder[key] = FSDPTensor.of(Run(shard.clone(), cut), parameter.shape)
        elif is_flat and value.shape == parameter._run.shard.shape:
            holder[key] = FSDPTensor.of(Run(value.contiguous(), cut), parameter.shape)
    for group in groups:
        group.pop(STAMP, None)


def _entries(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[_Entry]:
    """Plain tensors with no dimensions, such as a count of steps, are right as they are."""
    states = getattr(optimizer, "state", {})  # a wrapper of another optimizer may have none
    for parameter in group["params"]:
        holders = [states.get(parameter)]
        for holder in holders:
            if not isinstance(holder, dict | list):
                continue
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if not isinstance(value, torch.Tensor):
                    holders.append(value)
                elif value.dim() or isinstance(value, FSDPTensor) or _is_moment(optimizer, key):
                    yield _Entry(parameter, holder, key, value)


def _is_moment(optimizer: Optimizer, key: object) -> bool:
    """For a parameter with no dimensions, only the key tells a moment from a count of steps."""
    return type(optimizer) in ELEMENTWISE and key not in SCALARS


def _is_pickled(value: torch.Tensor) -> bool:
    return isinstance(value, FSDPTensor) and value._run.cut.groups is None


def _has_shape_of_shard(entry: _Entry) -> bool:
    assert isinstance(entry.parameter, FSDPTensor)
    if isinstance(entry.value, FSDPTensor):
        return False
    return entry.value.shape == entry.parameter._run.shard.shape


def _problem(optimizer: Optimizer, entry: _Entry) -> str:
    parameter, _, key, value = entry
    if isinstance(value, FSDPTensor):
        saved = value._run.cut
        if not _is_pickled(value):
            return ""
        if isinstance(parameter, FSDPTensor) and saved.lines_up_with(parameter._run.cut):
            return ""
        return (
            f"has shard {saved.edges.own} of {saved.edges.ranks} of {saved.name!r}, which is not "
            "what this rank holds"
        )
    if not isinstance(parameter, FSDPTensor) or type(optimizer) not in ELEMENTWISE:
        return ""
    if value.shape == parameter.shape or _has_shape_of_shard(entry):
        return ""
    return (
        f"has {value.numel()} elements in {key!r} of {parameter._run.cut.name!r}, of whose "
        f"{parameter.numel()} this rank holds {len(parameter._run.shard)}"
    )


def _stamp_problem(optimizer: Optimizer, group: dict[str, Any]) -> str:
    saved = group.get(STAMP, "").partition(", values ")[0]
    held = _stamp_of(group)
    if saved in ("", held):
        return ""
    if all(entry.value.shape == entry.parameter.shape for entry in _entries(optimizer, group)):
        return ""  # the program has joined the shards itself
    return (
        f"is for {saved}, but this rank holds {held}. If you have cut it for these ranks, delete "
        f"{STAMP!r} from its param_groups"
    )


def _stamp_of(group: dict[str, Any]) -> str:
    """The stamp that this rank's shards were saved with."""
    parameters = [p for p in group["params"] if isinstance(p, FSDPTensor)]
    if not parameters:
        return "whole parameters"
    keys = []
    for parameter in parameters:
        edges = parameter._run.cut.edges
        keys.append((tuple(parameter.shape), edges.own, edges.first, edges.head, edges.size))
    edges = parameters[0]._run.cut.edges
    return f"shard {edges.own} of {edges.ranks} (layout {zlib.crc32(repr(keys).encode()):08x})"


def _refuse_together(optimizer: Optimizer, problem: str) -> None:
    """Raises if any rank has a problem: the rank whose state it is would wait for the others."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    cuts = [p._run.cut for p in parameters if isinstance(p, FSDPTensor)]
    refuses = bool(problem)
    for ranks in dict.fromkeys(ranks for cut in cuts if cut.groups for ranks in cut.groups.both):
        refuses = order.any_refuses(ranks, refuses)
    if refuses:
        problem = problem or "on another rank is for shards that it does not hold"
        raise RuntimeError(f"the optimizer state that was loaded {problem}. {_ADVICE}")
