"""What `trace` knows about an input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._sharding.layout import Shape, as_shape, wrap_dims
from .._sharding.placements import Placement


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The whole shape of an input, and one placement per mesh dim. None replicates it."""

    shape: Shape
    placements: tuple[Placement, ...] | None
    requires_grad: bool
    dtype: torch.dtype

    def __init__(
        self,
        shape: Sequence[int],
        placements: Sequence[Placement] | None = None,
        requires_grad: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = as_shape(shape)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, such as torch.float32, not {dtype!r}")
        if not isinstance(requires_grad, bool):
            raise TypeError(f"requires_grad must be True or False, not {requires_grad!r}")
        if requires_grad and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"a {dtype} input has no gradient: leave out requires_grad")
        checked = None if placements is None else wrap_dims(placements, shape)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "placements", checked)
        object.__setattr__(self, "requires_grad", requires_grad)
        object.__setattr__(self, "dtype", dtype)
