"""State that modules keep through `state_dict` hooks, or by overriding how they save and load.

Parameters, buffers and extra state are saved directly, whatever a hook does with their keys. This
file runs the modules' own `state_dict()`, without gathering, for every other value that it has,
and hands those to their `load_state_dict()`.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._training import DDP, FSDP
from .._training.fsdp_tensor import FSDPTensor, View
from .pieces import Key, Piece
from .reader import Reader

# What torch.compile and torch's checkpoint_wrapper add to names.
WRAPPER_PARTS = ("_orig_mod", "_checkpoint_wrapped_module")

# The attributes and methods of nn.Module that torch/nn/modules/module.py saves and loads through.
_TABLES = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
# The wrappers' own hooks only hide the wrapping, which `_unwrapped` takes away.
_WRAPPER_PACKAGES = ("fsdp_lite.", "torch.distributed.algorithms._checkpoint.")
_FIX = "Build the model as it was saved."


class Hooks:
    def __init__(self, model: nn.Module, extra_states: Collection[str]) -> None:
        self._model = model
        self._extra_states = extra_states  # their names
        with _unwrapped(model) as root:
            self._roots = dict(_outermost_with_hooks(root, ""))  # by prefix
            self.modules = [inner for outer in self._roots.values() for inner in outer.modules()]
        self._prefixes = tuple(self._roots)

    def cover(self, name: str) -> bool:
        """Whether a key of the state dict belongs to a module with hooks, or to one inside it."""
        return name.startswith(self._prefixes)

    def contents(self) -> dict[Key, object]:
        found: dict[Key, object] = {}
        with _unwrapped(self._model), torch.no_grad():
            for prefix, module in self._roots.items():
                state = module.state_dict()
                for name in self._kept_names(prefix, module, state):
                    found["hooks", prefix + name] = Piece.if_tensor(state[name])
        return found

    def read(self, reader: Reader) -> dict[str, Any]:
        keys = {str(key[1]): key for key in reader.keys if key[0] == "hooks"}
        if problems := [f"{n!r} is only in the checkpoint" for n in keys if not self.cover(n)]:
            raise reader.mismatch("model", problems, _FIX)
        reader.require_portable("model", keys.values(), "At another size, only buffers may differ.")
        return {name: reader.value(key) for name, key in keys.items()}

    def load(
        self, kept: Mapping[str, Any], buffers: Mapping[torch.Tensor, torch.Tensor], reader: Reader
    ) -> None:
        """Runs the hooks on what they saved. Parameters and extra state must be loaded already.

        `buffers` has the saved value of each buffer, which a hook may have to resize first.
        """
        by_memory = {_memory_of(buffer): value for buffer, value in buffers.items()}
        by_memory.pop(None, None)
        with _unwrapped(self._model), torch.no_grad():
            for prefix, module in self._roots.items():
                state = module.state_dict()
                expected = set(state)
                if reader.manifest.format_version > 1:  # version 1 has nothing to replace them with
                    for name in self._kept_names(prefix, module, state):
                        del state[name]
                for name, value in state.items():
                    state[name] = by_memory.get(_memory_of(value), value)
                for name, value in kept.items():
                    if name.startswith(prefix):
                        state[name.removeprefix(prefix)] = value
                if problems := _load(module, state, expected, prefix):
                    raise reader.mismatch("model", problems, _FIX)

    def _kept_names(self, prefix: str, module: nn.Module, state: Mapping[str, Any]) -> list[str]:
        """The keys of a module's state dict whose values are not saved directly."""
        tensors: list[torch.Tensor | None] = list(module.parameters())
        for inner in module.modules():
            persistent = inner._buffers.keys() - inner._non_persistent_buffers_set
            tensors += [inner._buffers[name] for name in persistent]
        direct = set(map(_memory_of, tensors)) - {None}
        return [
            name
            for name, value in state.items()
            if _memory_of(value) not in direct and prefix + name not in self._extra_states
        ]


def _memory_of(value: object) -> object:
    """Equal for a tensor and its `detach()`, which is what a state dict holds. Otherwise None."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    if isinstance(value, FSDPTensor):
        return value._run, View.of(value)
    return value.untyped_storage()._cdata, View.of(value)


def _load(module: nn.Module, state: dict[str, Any], expected: set[str], prefix: str) -> list[str]:
    """Returns what did not fit. Not strict, as a hook may drop keys, or add some for others."""
    accepted = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in accepted)
    options = {"strict": False} if takes_strict else {}
    try:
        result = module.load_state_dict(state, **options)
    except RuntimeError as error:
        heading, *lines = str(error).splitlines() or [""]
        if not heading.startswith("Error(s) in loading state_dict"):
            raise  # from the model's own code
        return [f"in {prefix[:-1] or 'the model'}, {line.strip()}" for line in lines]
    unread = getattr(result, "unexpected_keys", ())  # an override may return nothing
    return [
        f"{prefix + name!r} is only in the checkpoint" for name in unread if name not in expected
    ]


def _outermost_with_hooks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    overrides = any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
        for name in _METHODS
    )
    if overrides or any(getattr(module, table) for table in _TABLES):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _outermost_with_hooks(child, f"{prefix}{name}.")


@contextlib.contextmanager
def _unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model without its wrappers and their hooks. A user's hooks on a wrapper move inwards."""
    seen: set[nn.Module] = set()

    def swap(holder: dict[str, Any], name: str, value: object) -> None:
        undo.callback(holder.__setitem__, name, holder[name])
        holder[name] = value

    def unwrap(module: nn.Module) -> nn.Module:
        layers = [module]
        while (inner := _wrapped_by(layers[0])) is not None:
            layers.insert(0, inner)
        core = layers[0]
        for table in _TABLES:
            hooks = [item for layer in layers for item in getattr(layer, table).items()]
            if hooks:
                users = OrderedDict(item for item in hooks if not _is_wrappers(item[1]))
                swap(vars(core), table, users)
        if core not in seen:
            seen.add(core)
            for name, child in list(core._modules.items()):
                if child is not None and (inner := unwrap(child)) is not child:
                    swap(core._modules, name, inner)
        return core

    with contextlib.ExitStack() as undo:
        yield unwrap(model)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, FSDP | DDP | nn.parallel.DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return next((module._modules[part] for part in WRAPPER_PARTS if part in module._modules), None)


def _is_wrappers(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_WRAPPER_PACKAGES)
