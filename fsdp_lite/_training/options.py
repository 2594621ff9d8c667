"""The choices that FSDP offers."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

# Called as torch calls it: policy(module=, recurse=, nonwrapped_numel=).
WrapPolicy = Callable[..., bool]


class ShardingStrategy(enum.Enum):
    """What is split among the ranks."""

    FULL_SHARD = enum.auto()
    """Parameters, gradients and optimizer state. Backward gathers the parameters again."""
    SHARD_GRAD_OP = enum.auto()
    """The same, but the gathered parameters stay from forward until backward."""
    HYBRID_SHARD = enum.auto()
    """FULL_SHARD within each node, and a replica on each node."""
    NO_SHARD = enum.auto()
    """Nothing."""


@dataclass(frozen=True)
class MixedPrecision:
    """Lower precision for compute and traffic. The optimizer's parameters keep their dtype."""

    param_dtype: torch.dtype | None = None
    """Of gathered parameters. None leaves them, and the inputs."""
    reduce_dtype: torch.dtype | None = None
    """In which the ranks' gradients are summed. None means `param_dtype`."""
    buffer_dtype: torch.dtype | None = None
    """To which floating-point buffers are cast, once. State dicts keep their own dtype."""
    cast_forward_inputs: bool = True
    """Rounds a wider argument to `param_dtype` at the operation where it meets a weight."""

    def __post_init__(self) -> None:
        if not isinstance(self.cast_forward_inputs, bool):
            raise TypeError(
                f"cast_forward_inputs must be True or False, not {self.cast_forward_inputs!r}"
            )
        for name in ("param_dtype", "reduce_dtype", "buffer_dtype"):
            dtype = getattr(self, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise TypeError(
                    f"{name} must be a floating-point dtype such as torch.bfloat16, "
                    f"or None, not {dtype!r}"
                )


class ModuleWrapPolicy:
    """Makes a unit of each instance of these classes."""

    def __init__(self, module_classes: Iterable[type[nn.Module]]) -> None:
        classes = tuple(module_classes) if isinstance(module_classes, Iterable) else None
        if classes is None or not all(
            isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes
        ):
            raise TypeError(
                "ModuleWrapPolicy takes a set of module classes, as in "
                f"ModuleWrapPolicy({{nn.Linear}}), not {module_classes!r}"
            )
        self._classes = classes

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
        return recurse or isinstance(module, self._classes)


class SizeWrapPolicy:
    """Makes a unit of each module with at least `min_params` elements outside smaller units."""

    def __init__(self, min_params: float) -> None:
        if not isinstance(min_params, int | float) or not min_params >= 1:
            raise ValueError(f"min_params must be a number of at least 1, not {min_params!r}")
        self._min_params = min_params

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
        return recurse or nonwrapped_numel >= self._min_params
