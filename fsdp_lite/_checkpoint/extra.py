"""The objects of `extra=`, each of which is saved as one record.

A tensor in it that is sharded like one of the model's parameters, as a moving average is, is stored
apart and whole, so that it loads at any world size. The record has a *reference* in its place.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.utils import _pytree as pytree

from .._training.fsdp_tensor import FSDPTensor, saved_attributes, whole_run
from .pieces import Key, Piece

if TYPE_CHECKING:
    # They import DCP, which is slow.
    from .model_state import ModelState
    from .reader import Reader

_REFERENCE = "fsdp_lite_sharded"  # the key that marks a dict as one
_OTHERWISE = "Or leave that out of extra."


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Extra:
    def __init__(self, objects: Mapping[str, Stateful] | None) -> None:
        if objects is None:
            objects = {}
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise TypeError(
                'extra must map names to objects, as in extra={"scheduler": scheduler}, '
                f"not {objects!r}."
            )
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"extra[{name!r}] must have state_dict() and load_state_dict(), which "
                    f"{type(value).__name__} has not. Pass the object itself and not its state, "
                    "and keep plain values in a class with those two methods."
                )
        # In one order on every rank, since the methods of a wrapped model are collectives.
        self._objects = {("extra", name): objects[name] for name in sorted(objects)}

    def contents(self, model: ModelState) -> dict[Key, object]:
        found: dict[Key, object] = {}
        for key, value in self._objects.items():
            found.update(_split(key, value.state_dict(), model))
        return found

    def read(self, reader: Reader, model: ModelState) -> dict[Key, object]:
        saved = [key for key in reader.keys if key[0] == "extra"]
        if problems := [f"{key[1]!r} was not saved" for key in self._objects if key not in saved]:
            names = ", ".join(repr(key[1]) for key in saved) or "no extra objects"
            fix = f"The checkpoint has {names}. Leave the others out of extra."
            raise reader.mismatch("extra objects", problems, fix)
        reader.require_portable("extra objects", self._objects, _OTHERWISE)
        return {key: _join(key, reader, model) for key in self._objects}

    def apply(self, staged: Mapping[Key, object]) -> None:
        for key, value in self._objects.items():
            value.load_state_dict(staged[key])

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        before = []
        for value in self._objects.values():
            with contextlib.suppress(Exception):  # some have no state until they are first used
                before.append((value, copy.deepcopy(value.state_dict())))
        try:
            yield
        except BaseException:
            for value, state in before:
                with contextlib.suppress(Exception):  # it may be what raised in the first place
                    value.load_state_dict(state)
            raise


def _split(key: Key, state: object, model: ModelState) -> dict[Key, object]:
    """An object's record, and the tensors that it refers to."""
    # By identity, since the parameters of another model may have equal cuts.
    names = {id(p._run.cut): name for p, name in model.names.items() if isinstance(p, FSDPTensor)}
    pieces: dict[Key, object] = {}

    @functools.cache  # a tensor that the state has twice stays one
    def refer(tensor: FSDPTensor) -> object:
        name = names.get(id(tensor._run.cut))
        if name is None or not whole_run(tensor) or tensor.shape != model.parameters[name].shape:
            return tensor
        tensor._run.note_use()
        number = str(len(pieces))
        pieces["sharded", key[1], number] = Piece.of(tensor)
        return {
            _REFERENCE: number,
            "like": name,
            "is_cpu": tensor.is_cpu,
            "requires_grad": tensor.requires_grad,
            "attributes": saved_attributes(tensor),
        }

    record = pytree.tree_map_only(FSDPTensor, refer, state)
    return {key: record if pieces else state, **pieces}


def _join(key: Key, reader: Reader, model: ModelState) -> object:
    """The inverse of `_split`. Each tensor is sharded as its parameter is now."""
    tensors: dict[Key, torch.Tensor] = {}

    def is_reference(value: object) -> bool:
        return isinstance(value, dict) and _REFERENCE in value

    def follow(reference: Any) -> torch.Tensor:
        stored, name = ("sharded", key[1], reference[_REFERENCE]), reference["like"]
        if stored not in tensors:
            reader.require_portable("extra objects", [stored], _OTHERWISE)
            if name not in model.parameters:
                problem = f"{key[1]!r} has a tensor like {name!r}, which this rank's model lacks"
                raise reader.mismatch("extra objects", [problem], "Leave that out of extra.")
            reader.require_one_tensor("extra objects", stored, model.sharers(name))
            parameter = model.parameters[name]
            tensor = reader.like(stored, parameter)
            tensor = tensors[stored] = (
                tensor if reference["is_cpu"] else tensor.to(parameter.device)
            )
            vars(tensor.requires_grad_(reference["requires_grad"])).update(reference["attributes"])
        return tensors[stored]

    record = reader.value(key, keep_on_gpu=True)
    state = pytree.tree_map_only(is_reference, follow, record, is_leaf=is_reference)
    return state if tensors else record
