"""What this rank holds of a model, under the keys of the unwrapped model's state dict."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._training import buffers
from .._training.flat import home_of
from .._training.fsdp_tensor import FSDPTensor
from .._training.rollback import has_extra_state
from .._training.shards import plain_buffers, plain_modules, plain_parameters
from .hooks import WRAPPER_PARTS, Hooks
from .pieces import Key, Piece, Shape, Sharers
from .reader import Reader

_SHARDED_BY_TORCH = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("torch.distributed.tensor", "DTensor"),
)


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        modules = dict(plain_modules(model))
        under_torch_ddp = {
            f"{prefix}module"
            for prefix, module in modules.items()
            if isinstance(module, nn.parallel.DistributedDataParallel)
        }

        def plain(name: str) -> str:
            parts = name.split(".")
            return ".".join(
                part
                for count, part in enumerate(parts, 1)
                if part not in WRAPPER_PARTS and ".".join(parts[:count]) not in under_torch_ddp
            )

        _require_own_sharding(model)
        self.parameters = {plain(name): p for name, p in _checked_parameters(model).items()}
        self._holders = {plain(name): holder for name, holder in plain_buffers(model).items()}
        self._buffers = {key: m.get_buffer(name) for key, (m, name) in self._holders.items()}
        self._with_extra_state = {
            plain(f"{prefix}_extra_state"): module
            for prefix, module in modules.items()
            if has_extra_state(module)
        }
        self.all_names = [*self.parameters, *self._buffers, *self._with_extra_state]
        self.hooks = Hooks(model, self._with_extra_state)
        self.names: dict[nn.Parameter, str] = {}  # the first name of each
        self.tied: dict[str, str] = {}  # from each later name to the first
        for name, parameter in self.parameters.items():
            if self.names.setdefault(parameter, name) != name:
                self.tied[name] = self.names[parameter]

    def first_name(self, name: str) -> str:
        return self.tied.get(name, name)

    def sharers(self, name: str) -> Sharers:
        home = home_of(self.parameters[name])
        group = home[0].groups.shard if home else None
        return () if group is None else tuple(dist.get_process_group_ranks(group))

    @property
    def buffer_keys(self) -> set[Key]:
        return {("model", name) for name in self._buffers}

    def contents(self) -> dict[Key, Any]:
        found: dict[str, Any] = {
            name: Piece.of(parameter)
            for name, parameter in self.parameters.items()
            if name not in self.tied
        }
        for name, holder in self._holders.items():
            found[name] = Piece.of(buffers.exact(*holder))
        for name, module in self._with_extra_state.items():
            found[name] = Piece.if_tensor(module.get_extra_state())
        return {("model", name): content for name, content in found.items()}

    def check(self, reader: Reader, on_any_rank: Collection[str]) -> None:
        """Raises unless the checkpoint fits. `on_any_rank` has the names of all ranks' models."""
        keys = {name: ("model", name) for name in self.all_names}
        reader.require_portable("model", keys.values(), "At another size, only buffers may differ.")
        saved = {name: key for name, key in keys.items() if reader.has(key)}
        problems = [f"{name!r} is only in the model" for name in keys if name not in saved]
        for key in reader.all_keys:
            if key[0] == "model" and key[1] not in keys:
                was_this_ranks_own = reader.differs(key) and reader.has(key)
                if was_this_ranks_own or key[1] not in on_any_rank:
                    problems.append(f"{key[1]!r} is only in the checkpoint")
        for name, key in saved.items():
            if name in self.parameters:
                shape, dtype = self.parameters[name].shape, self.parameters[name].dtype
            elif name in self._buffers:
                shape, dtype = self._buffers[name].shape, self._buffers[name].dtype
                if self.hooks.cover(name) and (saved_shape := reader.shape(key)) is not None:
                    shape = torch.Size(saved_shape)  # its module may resize it while loading
            else:
                continue
            if reader.shape(key) != tuple(shape):
                theirs, ours = f"shape {_listed(reader.shape(key))}", str(list(shape))
            elif reader.dtype(key) == dtype or (
                # Mixed precision casts buffers, and is a matter of wrapping.
                name in self._buffers
                and dtype.is_floating_point
                and reader.dtype(key).is_floating_point
            ):
                continue
            else:
                theirs, ours = f"dtype {_named(reader.dtype(key))}", _named(dtype)
            problems.append(f"{name!r} has {theirs} in the checkpoint and {ours} in the model")
        if problems:
            raise reader.mismatch("model", problems, "Build the model as it was saved.")

    def read(self, reader: Reader) -> dict[str, Any]:
        """This rank's part of a checkpoint that passed `check`, on the CPU."""
        staged = {
            name: reader.value(("model", name))
            for name in [*self._buffers, *self._with_extra_state]
        }
        for name, parameter in self.parameters.items():
            reader.require_one_tensor("model", ("model", name), self.sharers(name))
            part = reader.part(("model", name), parameter)
            first = staged.setdefault(self.first_name(name), part)
            if first is not part and not torch.equal(
                first.view(torch.uint8), part.view(torch.uint8)
            ):
                problem = (
                    f"{name!r} is tied to {self.tied[name]!r}, but was saved with other values"
                )
                raise reader.mismatch("model", [problem], "Build the model as it was saved.")
        return staged

    @property
    def with_extra_state(self) -> list[nn.Module]:
        return list(self._with_extra_state.values())

    @torch.no_grad()
    def apply_extra_state(self, staged: dict[str, Any]) -> None:
        for name, module in self._with_extra_state.items():
            module.set_extra_state(staged[name])

    def apply_with_hooks(
        self, staged: dict[str, Any], kept: dict[str, Any], reader: Reader
    ) -> None:
        """Loads the modules that have hooks. `kept` is the state that those hooks saved."""
        names = {name for name in self.all_names if self.hooks.cover(name)}
        self.apply_tensors(staged, names)
        loaded = {self._buffers[name]: staged[name] for name in self._buffers if name in names}
        self.hooks.load(kept, loaded, reader)
        problems = [
            f"{name!r} has shape {list(staged[name].shape)} in the checkpoint"
            for name, (module, key) in self._holders.items()
            if module.get_buffer(key).shape != staged[name].shape
        ]
        if problems:
            raise reader.mismatch("model", problems, "Build the model as it was saved.")

    @torch.no_grad()
    def apply_tensors(self, staged: dict[str, Any], names: Collection[str]) -> None:
        for name in dict.fromkeys(
            self.first_name(name) for name in names if name in self.parameters
        ):
            parameter = self.parameters[name]
            if home := home_of(parameter):
                home[0].writes.copies.forgive(home[0].names[home[1]])
            if isinstance(parameter, FSDPTensor):
                parameter._run.shard.copy_(staged[name])
                torch.autograd.graph.increment_version(parameter)
            else:
                parameter.copy_(staged[name].view(parameter.shape))
        for name in filter(self._holders.__contains__, names):
            module, key = self._holders[name]
            buffer, value = module.get_buffer(key), staged[name]
            if buffer.shape == value.shape:  # else its module's hooks have yet to resize it
                buffers.remember(module, key, value)
                buffer.copy_(value.to_sparse(buffer.sparse_dim()) if buffer.is_sparse else value)


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _listed(shape: Shape | None) -> list[int] | None:
    return None if shape is None else list(shape)


def _require_own_sharding(model: nn.Module) -> None:
    kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _SHARDED_BY_TORCH)
    if any(isinstance(part, kinds) for part in (*model.modules(), *model.parameters())):
        raise TypeError(
            "This model was sharded by torch, not by fsdp_lite. Use torch.distributed.checkpoint "
            "with get_state_dict, which also reads these checkpoints."
        )


def _checked_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"The parameter {name!r} has no values yet. Wrap a model on the meta device in "
                "FSDP, or call to_empty(); run a lazy one once."
            )
    parameters = plain_parameters(model)
    # Leaving summon_full_params would write its copies over what was loaded.
    if not set(model.parameters()) <= set(parameters.values()):
        raise RuntimeError("Save and load checkpoints outside summon_full_params() and forward.")
    return parameters
