"""Divides a model into units, and shards them one at a time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from . import buffers, checks, engine, forward, meta, order, slots
from .flat import Flat, home_of
from .fsdp_tensor import guard_data_of_plain_tensors, hide_from_compiler
from .groups import Groups
from .guards import has_gradient_hook
from .optimizers import watch_optimizers
from .options import MixedPrecision, ShardingStrategy, WrapPolicy
from .precision import round_rnn_inputs

_next_serial = 0


@dataclass(frozen=True)
class Options:
    groups: Groups
    strategy: ShardingStrategy
    policy: WrapPolicy | None
    precision: MixedPrecision
    init: meta.InitFunction | None
    device: torch.device | None


class Plan:
    """Decides and checks everything, and leaves the model alone until `shard()`."""

    def __init__(
        self, root: nn.Module, options: Options, is_wrapped: Callable[[nn.Module], bool]
    ) -> None:
        self._root = root
        self._options = options
        self._is_wrapped = is_wrapped
        self._names: dict[nn.Module, str] = {}  # children before their parents
        self._inner: set[nn.Module] = set()
        self._choose(root, "", options.policy)
        self.units = [module for module in self._names if module in self._inner] + [root]
        self._holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in self._names:
            for key, parameter in slots.stored_parameters(module).items():
                self._holders[parameter].append((module, key))
        self._owners = self._nearest_common_units()
        self._device = options.device or self._default_device()
        self._check()

    def flats(self, unit: nn.Module) -> list[Flat]:
        """Those that a sharded unit owns, and those with a parameter that is tied to one of its."""
        owned = [home[0] for p in self._owned(unit) if (home := home_of(p))]
        return list(dict.fromkeys(owned + slots.flats_of(self._members(unit))))

    def shard(self) -> None:
        options = self._options
        self._agree_on_serials()
        watch_optimizers()
        hide_from_compiler()
        guard_data_of_plain_tensors()
        on_meta = {m for m in self._names if any(t.is_meta for t in meta.own_tensors(m).values())}
        for parameter in self._holders:
            self._bind(parameter)  # if it is tied to a unit that was wrapped earlier
        # In the order of construction, so that a seed gives the values that one process gets.
        for module, name in self._names.items():
            if module in on_meta:
                # As a forward, since it may write to the weights of units inside it.
                init = functools.partial(meta.materialize, module, name, self._device, options.init)
                with torch.no_grad():
                    forward.run(forward.Unit(), init)
            if module in self._inner or module is self._root:
                self._shard_unit(module)
        self._prepare_buffers()
        if options.precision.param_dtype and options.precision.cast_forward_inputs:
            for module in self._names:
                if isinstance(module, nn.RNNBase):
                    module.register_forward_pre_hook(round_rnn_inputs, with_kwargs=True)

    def replace_units(self, wrap: Callable[[nn.Module], nn.Module]) -> None:
        wrappers = {unit: wrap(unit) for unit in self.units[:-1]}
        for module in self._names:
            for key, child in self._children(module).items():
                module._modules[key] = wrappers.get(child, child)

    def _owned(self, unit: nn.Module) -> list[nn.Parameter]:
        return [parameter for parameter, owner in self._owners.items() if owner is unit]

    def _members(self, unit: nn.Module) -> Iterator[nn.Module]:
        yield unit
        for child in self._children(unit).values():
            if child not in self._inner:
                yield from self._members(child)

    def _children(self, module: nn.Module) -> dict[str, nn.Module]:
        items = module._modules.items()
        return {key: m for key, m in items if m is not None and not self._is_wrapped(m)}

    def _choose(self, module: nn.Module, name: str, policy: WrapPolicy | None) -> set[nn.Parameter]:
        """Returns the parameters at and below `module` that are in no inner unit."""
        if policy is not None:
            size = sum(parameter.numel() for parameter in module.parameters())
            policy = policy if policy(module=module, recurse=True, nonwrapped_numel=size) else None
        loose = set(slots.stored_parameters(module).values())
        for key, child in self._children(module).items():
            if child not in self._inner:
                loose |= self._choose(child, f"{name}.{key}".lstrip("."), policy)
        self._names.setdefault(module, name)
        # A container such as ModuleList is never called, so it would never gather.
        callable_ = type(module).forward is not nn.Module.forward
        if policy is not None and callable_ and module is not self._root:
            size = sum(parameter.numel() for parameter in loose)
            if policy(module=module, recurse=False, nonwrapped_numel=size):
                self._inner.add(module)
                return set()
        return loose

    def _nearest_common_units(self) -> dict[nn.Parameter, nn.Module]:
        common: dict[nn.Parameter, list[nn.Module]] = {}

        def walk(module: nn.Module, around: list[nn.Module]) -> None:
            for parameter in slots.stored_parameters(module).values():
                common[parameter] = [u for u in common.get(parameter, around) if u in around]
            for child in self._children(module).values():
                walk(child, [*around, child] if child in self._inner else around)

        walk(self._root, [self._root])
        return {p: units[-1] for p, units in common.items() if home_of(p) is None}

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (f"{name}.{key}".lstrip("."), tensor)
            for module, name in self._names.items()
            for key, tensor in meta.own_tensors(module).items()
            if home_of(tensor) is None
        ]

    def _default_device(self) -> torch.device:
        for parameter in self._root.parameters():
            if not parameter.is_meta:
                return parameter.device
        if "nccl" in dist.get_backend_config():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _check(self) -> None:
        options, tensors = self._options, self._tensors()
        checks.require_ordinary(tensors)
        facts = [options.strategy.name, repr(options.precision), *checks.describe(tensors)]
        facts += [f"a unit at {self._names[unit]!r}" for unit in self.units]
        options.groups.require_same(facts, self._device)
        first_at: dict[tuple[torch.device, int], tuple[str, torch.Tensor]] = {}
        for name, tensor in tensors:
            if tensor in self._owners and engine.gradient_hook_count(tensor):
                raise RuntimeError(has_gradient_hook(name))
            if tensor in self._owners and tensor.numel() and not tensor.is_meta:
                other, first = first_at.setdefault(
                    (tensor.device, tensor.data_ptr()), (name, tensor)
                )
                if first is not tensor:
                    raise ValueError(
                        f"{other!r} and {name!r} are two parameters in the same memory, which "
                        "sharding would part. Tie them by giving both modules one nn.Parameter."
                    )
        for module, name in self._names.items():
            on_meta = [key for key, tensor in meta.own_tensors(module).items() if tensor.is_meta]
            if on_meta and options.init is None and meta.default_init(module) is None:
                raise ValueError(
                    f"{f'{name}.{on_meta[0]}'.lstrip('.')!r} is on the meta device, and "
                    f"{type(module).__name__} has no reset_parameters(). Pass param_init_fn."
                )

    def _agree_on_serials(self) -> None:
        global _next_serial
        _next_serial = order.join(self._options.groups, self._device, _next_serial)

    def _shard_unit(self, unit: nn.Module) -> None:
        global _next_serial
        options = self._options
        kinds: dict[Any, list[nn.Parameter]] = defaultdict(list)
        for parameter in self._owned(unit):
            # Batch norm's kernels want weights in the dtype of the running statistics.
            exact = any(isinstance(holder, _NormBase) for holder, _ in self._holders[parameter])
            precision = MixedPrecision() if exact else options.precision
            device = options.device or parameter.device
            # Frozen parameters lie apart, so that no gradient is sent for them.
            kinds[precision, device, parameter.dtype, parameter.requires_grad].append(parameter)
        for (precision, device, *_), parameters in kinds.items():
            flat = Flat(
                parameters,
                options.groups,
                serial=_next_serial,
                device=device,
                precision=precision,
                reshards=options.strategy is not ShardingStrategy.SHARD_GRAD_OP,
            )
            _next_serial += 1
            for parameter in flat.parameters:
                self._bind(parameter)

    def _bind(self, parameter: nn.Parameter) -> None:
        if home := home_of(parameter):
            for module, key in self._holders[parameter]:
                slots.bind(module, key, home)

    def _prepare_buffers(self) -> None:
        options = self._options
        found = dict.fromkeys(b for module in self._names for b in module.buffers(recurse=False))
        for buffer in found:
            buffer.data = buffer.data.to(device=options.device)
        options.groups.broadcast(found)
        if dtype := options.precision.buffer_dtype:
            buffers.cast((m for m in self._names if not isinstance(m, _NormBase)), dtype)
