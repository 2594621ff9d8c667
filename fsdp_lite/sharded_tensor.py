"""Constructors of ShardedTensor. Each allocates only this rank's shard.

`spec` is a `ChunkShardingSpec`, or a `ProcessMesh` together with `placements` and, if it is not
torch's default, `device`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._sharding.layout import as_shape
from ._sharding.placements import Partial, Placement
from ._sharding.tensor import ShardedTensor, Spec
from ._sharding.world import default_group, locate

__all__ = ["empty", "full", "ones", "rand", "zeros"]

_Size = int | Sequence[int]
_Placements = Sequence[Placement] | None
_Device = torch.device | str | None


def empty(
    spec: Spec,
    *size: _Size,
    dtype: torch.dtype | None = None,
    placements: _Placements = None,
    device: _Device = None,
) -> ShardedTensor:
    """A tensor whose values are not set."""
    layout, spec_device = locate(spec, placements, as_shape(size))
    if spec_device is not None and device is not None:
        raise TypeError("a ChunkShardingSpec names its own devices: pass no device")
    box = layout.box(default_group().rank())
    local = torch.empty(box.sizes if box else (0,), dtype=dtype, device=spec_device or device)
    return ShardedTensor._wrap(local, layout)


def zeros(
    spec: Spec,
    *size: _Size,
    dtype: torch.dtype | None = None,
    placements: _Placements = None,
    device: _Device = None,
) -> ShardedTensor:
    """A tensor of zeros."""
    return full(spec, as_shape(size), 0.0, dtype=dtype, placements=placements, device=device)


def ones(
    spec: Spec,
    *size: _Size,
    dtype: torch.dtype | None = None,
    placements: _Placements = None,
    device: _Device = None,
) -> ShardedTensor:
    """A tensor of ones."""
    return full(spec, as_shape(size), 1.0, dtype=dtype, placements=placements, device=device)


def full(
    spec: Spec,
    *size: Any,
    fill_value: complex | None = None,
    dtype: torch.dtype | None = None,
    placements: _Placements = None,
    device: _Device = None,
) -> ShardedTensor:
    """A tensor of one value: `full(spec, (8, 2), 1.5)` or `full(spec, 8, 2, fill_value=1.5)`."""
    if fill_value is None:
        if len(size) != 2 or not isinstance(size[0], Sequence):
            raise TypeError(
                "full needs a size and a value: full(spec, (8, 2), 1.5) "
                "or full(spec, 8, 2, fill_value=1.5)"
            )
        size, fill_value = size
    value = torch.full((), fill_value, dtype=dtype, device="cpu")
    tensor = empty(spec, *size, dtype=value.dtype, placements=placements, device=device)
    layout, rank = tensor._layout, default_group().rank()
    counts = rank in layout.mesh.ranks and layout.leads(rank, layout.mesh_dims(Partial))
    tensor._local.fill_(value if counts else 0)
    return tensor


def rand(
    spec: Spec,
    *size: _Size,
    dtype: torch.dtype | None = None,
    placements: _Placements = None,
    device: _Device = None,
) -> ShardedTensor:
    """A tensor drawn uniformly from [0, 1), as `torch.nn.init.uniform_` would fill it."""
    return empty(spec, *size, dtype=dtype, placements=placements, device=device).uniform_()
