"""The FSDP wrapper."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import checks, engine, forward, gradients
from .groups import GroupArgument, choose_groups
from .meta import InitFunction
from .options import MixedPrecision, ShardingStrategy, WrapPolicy
from .precision import RoundAtWeights, has_other_floats
from .slots import CANNOT_COPY, flats_of, slots_of, stored_parameters
from .structures import modules_in
from .summon import summoned
from .wrapping import Options, Plan

CHILD = "_fsdp_wrapped_module"


class FullyShardedDataParallel(nn.Module):
    """Splits a module's parameters, gradients and optimizer state among the ranks.

    Every rank starts from the first rank's parameters and buffers. Each parameter keeps its name
    and its identity, and has the whole tensor's shape and meaning; this rank stores a part of it.

    Args:
        process_group: The ranks; by default all. For HYBRID_SHARD, the pair
            `(shard_group, replicate_group)`; by default, the node and the ranks across nodes.
        auto_wrap_policy: Picks submodules that become units, each gathered only while it runs.
        param_init_fn: Called with each module that has tensors on the meta device, once they have
            storage, to set them. By default, the module's `reset_parameters()`.
        device_id: Where parameters and buffers are moved, one unit at a time.
    """

    _unit: forward.Unit
    _input_dtype: torch.dtype | None

    def __init__(
        self,
        module: nn.Module,
        process_group: GroupArgument = None,
        *,
        sharding_strategy: ShardingStrategy | None = ShardingStrategy.FULL_SHARD,
        auto_wrap_policy: WrapPolicy | None = None,
        mixed_precision: MixedPrecision | None = None,
        param_init_fn: InitFunction | None = None,
        device_id: torch.device | str | int | None = None,
    ) -> None:
        engine.require_visible_hooks()
        checks.require_module(module)
        if isinstance(module, FullyShardedDataParallel):
            raise ValueError("this module is already wrapped by FSDP")
        if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
            raise ValueError("FSDP cannot shard a TorchScript module. Wrap the Python one.")
        strategy = ShardingStrategy.FULL_SHARD if sharding_strategy is None else sharding_strategy
        precision = MixedPrecision() if mixed_precision is None else mixed_precision
        _require_option_types(strategy, precision, auto_wrap_policy)
        groups = choose_groups(process_group, strategy)
        # An empty tensor turns "cuda" into the current GPU.
        device = None if device_id is None else torch.empty(0, device=device_id).device
        options = Options(groups, strategy, auto_wrap_policy, precision, param_init_fn, device)
        plan = Plan(module, options, lambda child: isinstance(child, FullyShardedDataParallel))
        plan.shard()
        units = {unit: forward.Unit(plan.flats(unit)) for unit in plan.units}

        def wrap(inner: nn.Module) -> nn.Module:
            wrapper = FullyShardedDataParallel.__new__(FullyShardedDataParallel)
            wrapper._adopt(inner, units[inner], precision)
            return wrapper

        plan.replace_units(wrap)
        self._adopt(module, units[module], precision)
        self._name_flats()

    def _adopt(self, module: nn.Module, unit: forward.Unit, precision: MixedPrecision) -> None:
        nn.Module.__init__(self)
        input_dtype = precision.param_dtype if precision.cast_forward_inputs else None
        vars(self).update(_unit=unit, _input_dtype=input_dtype, training=module.training)
        self._modules[CHILD] = module
        self.register_load_state_dict_post_hook(_unwrap_reported_keys)  # type: ignore[no-untyped-call]

    def _name_flats(self) -> None:
        for name, module in reversed(list(self.named_modules())):
            for key, (flat, index) in getattr(slots_of(module), "homes", {}).items():
                flat.names[index] = flat.cuts[index].name = f"{name}.{key}".lstrip(".")
            if isinstance(module, FullyShardedDataParallel):
                for flat in module._unit.flats:
                    flat.unit_name = f"unit {name!r}" if name else "the outermost unit"

    @property
    def module(self) -> nn.Module:
        """The wrapped module."""
        module = self._modules[CHILD]
        assert module is not None
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Not as a decorator, which would make everyone import the compiler.
            return torch.compiler.disable(self._run)(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        module = self.module
        if not (forward.in_forward() or engine.in_backward()):
            self._require_all_sharded()
        dtype = self._input_dtype
        rounding: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if dtype and has_other_floats((args, kwargs), dtype) and not self._is_summoned():
            rounding = RoundAtWeights(dtype)
        with rounding:
            return forward.run(
                self._unit, lambda: module(*args, **kwargs), training=module.training
            )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside keep their gradients whole on each rank, and send none.

        The next backward outside reduces the sum.
        """
        flats = [flat for flat in flats_of(self.modules()) if flat.syncs]
        for flat in flats:
            flat.syncs = False
        try:
            yield
        finally:
            for flat in flats:
                flat.syncs = True

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> torch.Tensor:
        """Clips by the norm of the whole gradient, and returns that norm. Every rank calls it."""
        return gradients.clip(flats_of(self.modules()), float(max_norm), float(norm_type))

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list[FullyShardedDataParallel]:
        """The wrappers at and below `module`; with `root_only`, those inside no other of them."""
        found = [m for m in module.modules() if isinstance(m, FullyShardedDataParallel)]
        if not root_only:
            return found
        inner = {m for wrapper in found for m in wrapper.module.modules()}
        return [wrapper for wrapper in found if wrapper not in inner]

    @staticmethod
    def summon_full_params(
        module: nn.Module, *, with_grads: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Inside, the parameters at and below `module` are plain tensors. Every rank enters it.

        On leaving, each that has changed takes its values from the first rank that changed it.
        """
        flats = flats_of(module.modules())
        return summoned(flats, "summon_full_params()", with_grads=with_grads, writeback=True)

    def _is_summoned(self) -> bool:
        flats = self._unit.flats or flats_of(self.modules())
        return any(flat.summoned for flat in flats)

    def _require_all_sharded(self) -> None:
        for module in modules_in(self):
            if module._parameters and slots_of(module) is None and stored_parameters(module):
                name = next(name for name, found in self.named_modules() if found is module)
                raise RuntimeError(
                    f"{name or 'the module'!r} got its parameters after FSDP wrapped the model, "
                    "so each rank would train them on its own. Add them before wrapping."
                )

    # The rest makes the wrapper invisible: names, attributes and items are the module's own.

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self.module.named_modules(memo, prefix, remove_duplicate)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Has whole parameters, so every rank calls it."""
        with summoned(self._unit.flats, "state_dict()", with_grads=False, writeback=False):
            return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        keys = [key for key in state_dict if key.startswith(prefix)]
        state_dict.update({f"{prefix}{CHILD}.{k[len(prefix) :]}": state_dict.pop(k) for k in keys})

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        """Shows `fn` whole parameters, one unit at a time, so every rank calls it."""
        with summoned(self._unit.flats, "apply()", with_grads=False, writeback=True):
            self.module.apply(fn)
        return self

    def train(self, mode: bool = True) -> Any:
        self.module.train(mode)
        vars(self)["training"] = mode
        return self

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get(CHILD)
        if module is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return module if name == CHILD else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name == CHILD or name in vars(self) or hasattr(type(self), name)
        if own:
            super().__setattr__(name, value)
        if name == "training" or not own:
            setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload,no-any-return]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(CANNOT_COPY)


FSDP = FullyShardedDataParallel


def _unwrap_reported_keys(module: nn.Module, result: Any) -> None:
    for keys in (result.missing_keys, result.unexpected_keys):
        keys[:] = [key.replace(f"{CHILD}.", "") for key in keys]


def _require_option_types(strategy: object, precision: object, policy: object) -> None:
    if not isinstance(strategy, ShardingStrategy):
        choices = ", ".join(member.name for member in ShardingStrategy)
        raise TypeError(
            f"sharding_strategy must be a fsdp_lite.ShardingStrategy ({choices}), not {strategy!r}"
        )
    if not isinstance(precision, MixedPrecision):
        raise TypeError(f"mixed_precision must be a fsdp_lite.MixedPrecision, not {precision!r}")
    if policy is not None and (not callable(policy) or isinstance(policy, type)):
        raise TypeError(
            "auto_wrap_policy must be a policy such as ModuleWrapPolicy({Block}) or "
            f"SizeWrapPolicy(min_params), not {policy!r}"
        )
