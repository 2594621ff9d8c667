"""One face for every kind of wrapper: whole parameters by plain name, no_sync and clipping."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

Tensors = Mapping[str, torch.Tensor | None]

# Some wrappers hide these parts of a name, some of the time, and no model has them as its own.
_WRAPPER_PARTS = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


def _is_a(value: object, module: str, name: str) -> bool:
    """isinstance, without paying to import a module that the user never did."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_dtensor(value: object) -> bool:
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def _outermost(module: nn.Module, *methods: str) -> list[Any]:
    # Asked of the class, since wrappers forward attributes to the module inside them.
    if any(hasattr(type(module), method) for method in methods):
        return [module]
    found = (inner for child in module.children() for inner in _outermost(child, *methods))
    return list({id(inner): inner for inner in found}.values())


def is_parallel(model: nn.Module) -> bool:
    return any(
        isinstance(module, nn.parallel.DistributedDataParallel)
        or hasattr(type(module), "summon_full_params")
        or (
            hasattr(type(module), "no_sync") and isinstance(getattr(module, "module", 0), nn.Module)
        )
        for module in model.modules()
    ) or any(_is_dtensor(parameter) for parameter in model.parameters())


def _whole(tensor: Any) -> torch.Tensor | None:
    if tensor is None:
        return None
    whole: torch.Tensor = tensor.full_tensor() if _is_dtensor(tensor) else tensor
    return whole.detach().clone()


def _tidy(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


class Wrapped:
    """`parallelize` applied to a copy of `model`."""

    def __init__(self, model: nn.Module, parallelize: Callable[[Any], Any]) -> None:
        plain = copy.deepcopy(model)
        # Holds the modules too, so that their ids stay taken.
        origins = {id(module): (path, module) for path, module in plain.named_modules()}
        module = parallelize(plain)
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"parallelize returned {type(module).__name__}, not a module. Return the model "
                "to train, also when it was changed in place."
            )
        self.module = module
        self._paths = {
            _tidy(path): origins[id(inner)][0]
            for path, inner in module.named_modules(remove_duplicate=False)
            if id(inner) in origins
        }
        self._names = {
            _tidy(name): name for name, _ in model.named_parameters(remove_duplicate=False)
        }

    def weights(self) -> Tensors:
        """Copies of the whole parameters, a tied one under each of its names. Collective."""
        if hasattr(self.module, "parity_state"):
            return self._from_hook(0)
        with self._summoned(with_grads=False):
            return self._read(lambda parameter: parameter)

    def gradients(self) -> Tensors:
        """Copies of the whole gradients. Collective."""
        if hasattr(self.module, "parity_state"):
            return self._from_hook(1)
        flat: list[torch.Tensor] = [
            parameter
            for parameter in self.module.parameters()
            if _is_a(parameter, "torch.distributed.fsdp", "FlatParameter")
        ]
        if flat:
            return self._flat_gradients(flat)
        with self._summoned(with_grads=True):
            return self._read(lambda parameter: parameter.grad)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in _outermost(self.module, "no_sync", "set_requires_gradient_sync"):
                if hasattr(type(wrapper), "no_sync"):
                    stack.enter_context(wrapper.no_sync())
                else:
                    wrapper.set_requires_gradient_sync(False)
                    stack.callback(wrapper.set_requires_gradient_sync, True)
            yield

    def clip(self, max_norm: float) -> torch.Tensor | None:
        """Clips the gradients as the wrapper's users would, and returns their norm."""
        own: Any = getattr(self.module, "clip_grad_norm_", None)
        if own is None:
            return _whole(nn.utils.clip_grad_norm_(self.module.parameters(), max_norm))
        norm = own(max_norm)
        return _whole(torch.tensor(norm) if isinstance(norm, float) else norm)

    def _from_hook(self, index: int) -> Tensors:
        hook: Any = self.module.parity_state
        state = hook()
        if not isinstance(state, dict) or not all(
            isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in state.values()
        ):
            raise TypeError("parity_state() must return a dict of name: (weight, gradient).")
        return {name: _whole(pair[index]) for name, pair in state.items()}

    @contextlib.contextmanager
    def _summoned(self, *, with_grads: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in _outermost(self.module, "summon_full_params"):
                options = {"with_grads": with_grads}
                if _is_a(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel"):
                    options["writeback"] = False
                stack.enter_context(type(wrapper).summon_full_params(wrapper, **options))
            yield

    def _read(self, pick: Callable[[torch.Tensor], torch.Tensor | None]) -> Tensors:
        copies: dict[torch.Tensor, torch.Tensor | None] = {}
        found = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if parameter not in copies:
                copies[parameter] = _whole(pick(parameter))
            found[self._plain_name(name)] = copies[parameter]
        return found

    def _plain_name(self, name: str) -> str:
        name = _tidy(name)
        path, _, leaf = name.rpartition(".")
        if path in self._paths:
            return f"{self._paths[path]}.{leaf}".lstrip(".")
        # The module was rebuilt. Any "module" in its path may be a wrapper's or the model's own.
        choices = [[part, ""] if part == "module" else [part] for part in name.split(".")]
        for parts in itertools.product(*choices):
            if (candidate := ".".join(filter(None, parts))) in self._names:
                return self._names[candidate]
        return name

    def _flat_gradients(self, flat: list[torch.Tensor]) -> Tensors:
        """FSDP1 with use_orig_params=False gathers weights only, so gradients pose as weights."""
        # What FSDP ignores or leaves outside has ordinary gradients.
        ordinary = set(self.module.parameters()) - set(flat)

        def gathered(values: list[torch.Tensor]) -> Tensors:
            for parameter, value in zip(flat, values, strict=True):
                parameter.data.copy_(value)
            with self._summoned(with_grads=False):
                return self._read(lambda p: p.grad if p in ordinary else p)

        weights = [parameter.detach().clone() for parameter in flat]
        # All bits set: a NaN that no arithmetic makes, which here stands for "no gradient".
        absent = [weight.clone() for weight in weights]
        for marker in absent:
            marker.view(torch.uint8).fill_(255)
        try:
            found = gathered(
                [a if p.grad is None else p.grad for p, a in zip(flat, absent, strict=True)]
            )
        finally:
            for parameter, weight in zip(flat, weights, strict=True):
                parameter.data.copy_(weight)
        return {name: None if _is_marker(value) else value for name, value in found.items()}


def _is_marker(tensor: torch.Tensor | None) -> bool:
    if tensor is None or tensor.is_sparse or not tensor.numel():
        return False
    return bool((tensor.reshape(-1).view(torch.uint8) == 255).all())
