"""An optimizer's state by parameter name, laid out as by torch's `get_optimizer_state_dict`."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from .._training.fsdp_tensor import FSDPTensor
from .._training.optimizer_state import SCALARS, STAMP
from .model_state import ModelState
from .pieces import Key, Piece, Sharers
from .reader import Reader

# They suit the machine and the wrapping, not the training, so a load keeps the optimizer's own.
_LOCAL_OPTIONS = ("foreach", "fused", "capturable", "param_names")


def kind(optimizer: Optimizer) -> str:
    """The name of torch's optimizer that this one derives from, or else its own."""
    for base in type(optimizer).__mro__:
        if base is not Optimizer and base.__module__.startswith("torch.optim"):
            return base.__name__
    return type(optimizer).__name__


def _group_names(model: ModelState, optimizer: Optimizer) -> list[list[str]]:
    if hasattr(optimizer, "consolidate_state_dict"):
        raise TypeError(
            f"{type(optimizer).__name__} shards its state in a way of its own, which cannot be "
            "saved or loaded here. Use a plain optimizer: FSDP shards its state."
        )
    groups = [[model.names.get(p, "") for p in group["params"]] for group in optimizer.param_groups]
    if strangers := sum(group.count("") for group in groups):
        raise ValueError(
            f"The optimizer holds {strangers} parameter(s) that the model does not. Pass the "
            "whole wrapped model, and build the optimizer from its parameters."
        )
    return groups


def contents(
    model: ModelState, optimizer: Optimizer
) -> tuple[dict[Key, Any], dict[Key, tuple[Sharers, str]]]:
    """What this rank holds, and the text of each value that a parameter's sharers must agree on."""
    groups = _group_names(model, optimizer)
    packed = optimizer.state_dict()
    found: dict[Key, Any] = {}
    common: dict[Key, tuple[Sharers, str]] = {}
    names: dict[int, str] = {}
    for number, (group, members) in enumerate(zip(packed["param_groups"], groups, strict=True)):
        names.update(zip(group["params"], members, strict=True))
        for option, value in {**group, "params": members}.items():
            if option not in ("param_names", STAMP):
                key: Key = ("optimizer", "param_groups", number, option)
                found[key] = Piece.if_tensor(value)
    if extra := [*(packed.keys() - {"state", "param_groups"}), *(packed["state"].keys() - names)]:
        raise TypeError(
            f"Cannot save {type(optimizer).__name__}: its state {extra[0]!r} belongs to no "
            "parameter or group. Save the model alone, and the optimizer by its own means."
        )
    for index, state in packed["state"].items():
        sharers = model.sharers(names[index])
        for field, value in state.items():
            key = ("optimizer", "state", names[index], field)
            found[key] = Piece.if_tensor(value)
            if sharers and _is_scalar(value):
                scalar = value.item() if isinstance(value, torch.Tensor) else value
                common[key] = sharers, repr(scalar)
    return found, common


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.dim() or isinstance(value, FSDPTensor))
    return value is None or isinstance(value, (int, float, str))


def read(reader: Reader, model: ModelState, optimizer: Optimizer) -> dict[str, Any]:
    """This rank's part of the saved state, as `optimizer.load_state_dict` takes it."""
    groups = _group_names(model, optimizer)
    own_keys = [key for key in reader.keys if key[0] == "optimizer"]
    reader.require_portable("optimizer", own_keys, "Or pass none, to load the model alone.")
    saved = _saved_groups(reader, model, optimizer, groups)
    indices = {name: index for index, name in enumerate(name for group in groups for name in group)}
    packed_groups = []
    for own, options, members in zip(optimizer.param_groups, saved, groups, strict=True):
        group = {**own, "params": [indices[name] for name in members]}
        group.pop(STAMP, None)
        for option, value in options.items():
            if option != "params" and option not in _LOCAL_OPTIONS:
                both = isinstance(value, torch.Tensor) and isinstance(own.get(option), torch.Tensor)
                group[option] = value.to(own[option].device) if both else value
        packed_groups.append(group)

    keys = [key for key in reader.keys if key[:2] == ("optimizer", "state")]
    # For a parameter with no dimensions, only the name tells a count of steps from a moment.
    scalars = {
        *SCALARS,
        *(k[3] for k in keys if reader.shape(k) == () and reader.shape(("model", k[2])) != ()),
    }
    state: dict[int, dict[Any, Any]] = {}
    for key in keys:
        name, field, shape = model.first_name(str(key[2])), key[3], reader.shape(key)
        parameter = model.parameters[name]
        reader.require_one_tensor("optimizer", key, model.sharers(name))
        if shape == tuple(parameter.shape) and (shape or field not in scalars):
            value = reader.like(key, parameter)
        else:
            value = reader.value(key)
        state.setdefault(indices[name], {})[field] = value
    return {"state": state, "param_groups": packed_groups}


def _saved_groups(
    reader: Reader, model: ModelState, optimizer: Optimizer, groups: list[list[str]]
) -> list[dict[Any, Any]]:
    saved: dict[Any, dict[Any, Any]] = {}
    for key in reader.keys:
        if key[:2] == ("optimizer", "param_groups"):
            saved.setdefault(key[2], {})[key[3]] = reader.value(key)
    problems = []
    if reader.manifest.optimizer is None:
        problem = "it was saved without an optimizer"
        raise reader.mismatch("optimizer", [problem], "Pass no optimizer to load the model alone.")
    if reader.manifest.optimizer != kind(optimizer):
        problems.append(f"it has the state of {reader.manifest.optimizer}, not {kind(optimizer)}")
    if len(saved) != len(groups):
        problems.append(f"it has {len(saved)} parameter group(s), not {len(groups)}")
    else:
        for number, members in enumerate(groups):
            theirs = {model.first_name(name) for name in saved[number]["params"]}
            for name in sorted(theirs.symmetric_difference(members)):
                where = "checkpoint" if name in theirs else "optimizer"
                problems.append(f"{name!r} is in group {number} only in the {where}")
    if problems:
        fix = "Build the optimizer as it was saved, or pass none to load the model alone."
        raise reader.mismatch("optimizer", problems, fix)
    return [saved[number] for number in range(len(groups))]
