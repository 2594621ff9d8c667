"""One interface to every kind of wrapper: reading parameters, no_sync and clipping."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .compare import dense
from .exchange import quiet

Tensors = Mapping[str, torch.Tensor | None]

# Some wrappers hide these parts of a name, some of the time, and no model has them as its own.
_WRAPPER_PARTS = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


def _is_a(value: object, module: str, name: str) -> bool:
    """Does what isinstance does, without paying to import a module that the user never did."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    """Returns whether the value is a DTensor, without importing that module."""
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def _outermost(module: nn.Module, *methods: str) -> list[Any]:
    """Returns the modules with one of these methods that lie in no other such module."""
    # Asked of the class, since wrappers forward attributes to the module inside them.
    if any(hasattr(type(module), method) for method in methods):
        return [module]
    found = (inner for child in module.children() for inner in _outermost(child, *methods))
    return list({id(inner): inner for inner in found}.values())


def is_parallel(model: nn.Module) -> bool:
    """Returns whether the model has a known wrapper or a DTensor in it."""
    return any(
        isinstance(module, nn.parallel.DistributedDataParallel)
        or hasattr(type(module), "summon_full_params")
        or (
            hasattr(type(module), "no_sync") and isinstance(getattr(module, "module", 0), nn.Module)
        )
        for module in model.modules()
    ) or any(is_dtensor(parameter) for parameter in model.parameters())


@quiet
def whole_copy(tensor: Any) -> torch.Tensor:
    """Returns a detached copy. A DTensor is gathered, which is a collective over its mesh."""
    whole: torch.Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor
    return whole.detach().clone()


def _local_parts(tensor: Any) -> list[torch.Tensor]:
    """Returns plain tensors that share the memory in which this rank holds its part of one."""
    if hasattr(tensor, "__tensor_flatten__"):  # torch's protocol for subclasses such as DTensor
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if torch.is_tensor(each) for part in _local_parts(each)]
    if tensor.layout != torch.strided:
        return []
    with torch._C.DisableTorchFunctionSubclass():
        return [tensor.data]


def _whole(tensor: Any) -> torch.Tensor | None:
    return None if tensor is None else whole_copy(tensor)


def has_values(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor has elements that can be read as numbers."""
    return not (tensor.is_meta or tensor.is_quantized or nn.parameter.is_lazy(tensor))


def tidy_name(name: str) -> str:
    """Returns a dotted name without the parts that torch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


class WrappedModel:
    """What `parallelize` makes of `plain`, which is a copy of the model that it may change."""

    def __init__(self, plain: nn.Module, parallelize: Callable[[Any], Any]) -> None:
        self.original_modules = dict(plain.named_modules())
        tensors = [
            *plain.named_parameters(remove_duplicate=False),
            *plain.named_buffers(remove_duplicate=False),
        ]
        self._names = {tidy_name(name): name for name, _ in tensors}
        module = parallelize(plain)
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"parallelize returned {type(module).__name__}, not a module. Return the model "
                "to train, also when it was changed in place. Put several in an nn.ModuleList."
            )
        self.module = module
        self.has_parity_state = hasattr(module, "parity_state")
        self.has_own_clipping = getattr(module, "clip_grad_norm_", None) is not None
        self._syncing: list[Any] = (
            [module]
            if "no_sync" in vars(module)
            else _outermost(module, "no_sync", "set_requires_gradient_sync")
        )
        self.can_skip_sync = bool(self._syncing)
        origins = {id(inner): path for path, inner in self.original_modules.items()}
        self._paths = {
            tidy_name(path): origins[id(inner)]
            for path, inner in module.named_modules(remove_duplicate=False)
            if id(inner) in origins
        }

    @quiet
    def weights(self) -> Tensors:
        """Returns copies of this rank's parameters, a tied one under each of its names. Collective.

        What a known wrapper or a DTensor has sharded is gathered. Other shards stay as they are.
        """
        if self.has_parity_state:
            return self._from_hook(0)
        with self._summoned(with_grads=False):
            return self._read(lambda parameter: parameter)

    @quiet
    def gradients(self) -> Tensors:
        """Returns copies of the gradients of what `weights` returns. Collective."""
        if self.has_parity_state:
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

    def local_gradients(self) -> list[torch.Tensor]:
        """Returns this rank's own gradients as they lie in memory, to be written to."""
        gradients = (p.grad for p in self.module.parameters() if p.grad is not None)
        return [part for gradient in gradients for part in _local_parts(gradient)]

    def registered_buffers(self) -> dict[str, torch.Tensor]:
        """Returns the module's own buffers by their plain names, as far as names can tell."""
        named = self.module.named_buffers(remove_duplicate=False)
        return {self._name_in_plain(tidy_name(name)): buffer for name, buffer in named}

    def buffers(self) -> dict[str, torch.Tensor]:
        """Returns dense copies of this rank's buffers. Collective, as a DTensor is gathered.

        A wrapper may run the original modules without having them as its children.
        """
        found = {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self.original_modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }
        found.update(self.registered_buffers())
        return {name: whole_copy(b).to_dense() for name, b in found.items() if has_values(b)}

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keeps every wrapper that can be told so from reducing gradients."""
        with contextlib.ExitStack() as stack:
            for wrapper in self._syncing:
                if hasattr(type(wrapper), "no_sync") or "no_sync" in vars(wrapper):
                    stack.enter_context(wrapper.no_sync())
                else:
                    wrapper.set_requires_gradient_sync(False)
                    stack.callback(wrapper.set_requires_gradient_sync, True)
            yield

    def clip(self, max_norm: float) -> torch.Tensor | None:
        """Clips the gradients as the wrapper's users would, and returns their norm."""
        if self.has_own_clipping:
            own: Any = self.module.clip_grad_norm_
            norm = own(max_norm)
            return _whole(torch.tensor(norm) if isinstance(norm, float) else norm)
        gradients = [p.grad for p in self.module.parameters() if p.grad is not None]
        if not gradients:
            return torch.zeros(())
        if len({getattr(gradient, "device_mesh", None) for gradient in gradients}) == 1:
            return _whole(nn.utils.clip_grad_norm_(self.module.parameters(), max_norm))
        # torch's function raises for DTensors beside plain tensors, or on several meshes.
        total = math.hypot(*(float(dense(whole_copy(gradient)).norm()) for gradient in gradients))
        for gradient in gradients:
            gradient.detach().mul_(min(1.0, max_norm / (total + 1e-6)))
        return torch.tensor(total, dtype=torch.float64)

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
            if parameter.is_meta:  # as are the layers that a stage has given up
                continue
            if parameter not in copies:
                copies[parameter] = _whole(pick(parameter))
            found[tidy_name(name)] = copies[parameter]
        return found

    def plain_name(self, name: str) -> str:
        """Returns the plain model's name for a key of `weights`, as far as names can tell."""
        if self.has_parity_state:
            return name
        return self._name_in_plain(name)

    def _name_in_plain(self, name: str) -> str:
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
        """Reads the gradients of FSDP1 with use_orig_params=False.

        It gathers weights only, so the gradients take their place for a moment.
        """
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
