"""Shows a module its weights while they are gathered, and its parameters at other times."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from .flat import Flat
from .forward import in_forward, weights_of
from .fsdp_tensor import MOVE_BEFORE_WRAPPING, FSDPTensor, Run

CANNOT_COPY = (
    "cannot copy or pickle a module that FSDP has wrapped. Copy it before wrapping, or take its "
    "weights with full_state_dict(model)."
)


class Slots(dict[str, Any]):
    """Takes the place of a module's `_parameters`, which every way to a parameter goes through."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.homes: dict[str, tuple[Flat, int]] = {}
        self.is_hidden = False  # from Module._apply

    def __getitem__(self, name: str) -> Any:
        home = self.homes.get(name)
        if home is not None and (weights := weights_of(home[0])) is not None:
            return weights[home[1]]
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        if self.is_hidden:
            return {}.items()
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return {name: self[name] for name in self}.values()

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self or value is not self[name]:
            self.__delitem__(name)

    def __delitem__(self, name: str) -> NoReturn:
        raise RuntimeError(
            f"cannot add, replace or remove the parameter {name!r} of a module that FSDP has "
            "wrapped. Do so before wrapping, or copy values in inside FSDP.summon_full_params()."
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(CANNOT_COPY)


def slots_of(module: nn.Module) -> Slots | None:
    return module._parameters if isinstance(module._parameters, Slots) else None


def stored_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own parameters as the optimizer holds them, whatever is gathered."""
    return {name: p for name, p in dict.items(module._parameters) if p is not None}


def flats_of(modules: Iterable[nn.Module]) -> list[Flat]:
    found = (slots.homes.values() for module in modules if (slots := slots_of(module)))
    return list(dict.fromkeys(flat for homes in found for flat, _ in homes))


def bind(module: nn.Module, name: str, home: tuple[Flat, int]) -> None:
    slots = slots_of(module)
    if slots is None:
        slots = vars(module)["_parameters"] = Slots(module._parameters)
        module.register_forward_pre_hook(_require_weights, prepend=True)
        module.register_state_dict_pre_hook(_require_whole)
        module._register_load_state_dict_pre_hook(_cut_to_shards, with_module=True)
        vars(module)["_apply"] = functools.partial(_convert, weakref.ref(module))
    slots.homes[name] = home


def _homes(module: nn.Module) -> dict[str, tuple[Flat, int]]:
    slots = slots_of(module)
    return slots.homes if slots else {}


def _convert(
    reference: weakref.ref[nn.Module],
    fn: Callable[[torch.Tensor], torch.Tensor],
    recurse: bool = True,
) -> nn.Module:
    """Stands for `Module._apply`, which `to()` calls, and which replaces unchanged parameters."""
    module = reference()
    slots = None if module is None else slots_of(module)
    assert module is not None and slots is not None
    for flat, index in slots.homes.values():
        sample = flat.chunk.new_empty(0)
        converted = fn(sample)
        if (converted.dtype, converted.device) != (sample.dtype, sample.device):
            raise RuntimeError(
                f"cannot change {flat.names[index]!r} to {converted.dtype} on {converted.device}. "
                f"{MOVE_BEFORE_WRAPPING}"
            )
    slots.is_hidden = True
    try:
        return type(module)._apply(module, fn, recurse)  # type: ignore[no-any-return]
    finally:
        slots.is_hidden = False


def _require_weights(module: nn.Module, args: Any) -> None:
    if in_forward():
        return
    for flat, index in _homes(module).values():
        if weights_of(flat) is None:
            raise RuntimeError(
                f"the module that holds {flat.names[index]!r} was called outside the forward of "
                "its FSDP wrapper, where its weights are not gathered. Go through the wrapper's "
                "forward. For inference by another method, such as generate(), use "
                "`with FSDP.summon_full_params(model), torch.no_grad():`."
            )


def _require_whole(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    for flat, index in _homes(module).values():
        if flat.sharded and weights_of(flat) is None:
            raise RuntimeError(
                f"this state dict would have only a shard of {flat.names[index]!r}. Call "
                "full_state_dict(model) with the wrapped model, on every rank."
            )


def _cut_to_shards(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for name, (flat, index) in _homes(module).items():
        value = state.get(prefix + name)
        if not isinstance(value, torch.Tensor) or weights_of(flat) is not None:
            continue
        flat.writes.copies.forgive(flat.names[index])
        shape = flat.places[index].shape
        if value.shape != shape:
            state[prefix + name] = flat.parameters[index]
            errors.append(
                f"size mismatch for {flat.names[index]}: the state has {tuple(value.shape)} and "
                f"the model {tuple(shape)}."
            )
            continue
        flat.note_load(index)
        if flat.sharded and not isinstance(value, FSDPTensor):
            # Every rank has the state, so each can take its part with no communication.
            cut = flat.cuts[index]
            state[prefix + name] = FSDPTensor.of(Run(cut.take_loaded(value.detach()), cut), shape)
