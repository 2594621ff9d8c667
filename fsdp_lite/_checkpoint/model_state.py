"""What this rank holds of a model, under the keys of the unwrapped model's state dict."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from .._training import buffers
from .._training.guards import plain as unmarked
from .._training.rollback import has_extra_state
from .._training.shards import LocalShard, local_shards, plain_buffers, plain_modules
from .pieces import Key, Piece, Shape
from .reader import Reader

# What torch.compile and torch's checkpoint_wrapper add to names.
_WRAPPER_PARTS = ("_orig_mod", "_checkpoint_wrapped_module")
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
                if part not in _WRAPPER_PARTS and ".".join(parts[:count]) not in under_torch_ddp
            )

        _require_own_sharding(model)
        self.shards = {plain(name): shard for name, shard in _checked_shards(model).items()}
        self._holders = {plain(name): holder for name, holder in plain_buffers(model).items()}
        self._buffers = {key: m.get_buffer(name) for key, (m, name) in self._holders.items()}
        self._with_extra_state = {
            plain(f"{prefix}_extra_state"): module
            for prefix, module in modules.items()
            if has_extra_state(module)
        }
        self.names: dict[nn.Parameter, str] = {}  # the first name of each
        self.tied: dict[str, str] = {}  # from each later name to the first
        for name, shard in self.shards.items():
            if self.names.setdefault(shard.parameter, name) != name:
                self.tied[name] = self.names[shard.parameter]

    def first_name(self, name: str) -> str:
        return self.tied.get(name, name)

    def contents(self) -> dict[Key, Any]:
        found: dict[str, Any] = {
            name: Piece(unmarked(shard.parameter), tuple(shard.shape), shard.start)
            for name, shard in self.shards.items()
            if name not in self.tied
        }
        for name, holder in self._holders.items():
            found[name] = Piece.whole(buffers.exact(*holder))
        for name, module in self._with_extra_state.items():
            found[name] = Piece.if_tensor(module.get_extra_state())
        return {("model", name): content for name, content in found.items()}

    def check(self, reader: Reader) -> None:
        saved = {str(key[1]): key for key in reader.keys if key[0] == "model"}
        own = dict.fromkeys([*self.shards, *self._buffers, *self._with_extra_state])
        problems = [f"{name!r} is only in the model" for name in own if name not in saved]
        problems += [f"{name!r} is only in the checkpoint" for name in saved if name not in own]
        for name, key in saved.items():
            if name in self.shards:
                shape, dtype = self.shards[name].shape, self.shards[name].parameter.dtype
            elif name in self._buffers:
                shape, dtype = self._buffers[name].shape, self._buffers[name].dtype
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
        for name, shard in self.shards.items():
            part = reader.run(("model", name), shard.start, shard.parameter.numel())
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

    @torch.no_grad()
    def apply_tensors(self, staged: dict[str, Any]) -> None:
        for parameter, name in self.names.items():
            parameter.copy_(staged[name].view(parameter.shape))
        for name, (module, key) in self._holders.items():
            buffer, value = module.get_buffer(key), staged[name]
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


def _checked_shards(model: nn.Module) -> dict[str, LocalShard]:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"The parameter {name!r} has no values yet. Wrap a model on the meta device in "
                "FSDP, or call to_empty(); run a lazy one once."
            )
    shards = local_shards(model)
    # Leaving summon_full_params would write its copies over what was loaded.
    if not set(model.parameters()) <= {shard.parameter for shard in shards.values()}:
        raise RuntimeError("Save and load checkpoints outside summon_full_params() and forward.")
    return shards
