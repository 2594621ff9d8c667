"""What a flat shard says of its shape."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from . import shard_errors as errors
from .tags import Cut

# The modules that stand between a shard and the code that asks it.
_GO_BETWEENS = (f"{__package__}.shard_", "torch._dynamo.eval_frame")


class ShardShape(tuple[int, ...]):
    """Stands in for `torch.Size`: it is `(n,)`, but its `len()` is that of the whole shape."""

    cut: Cut

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Size

    def __len__(self) -> int:
        return dimensions(self.cut)

    def __getitem__(self, index: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(index, int) and index and len(self.cut.shape) > 1:
            what = f"the size of dimension {index}"
            if index != -1:
                raise errors.ShapeError(errors.needs_the_whole(what, self.cut))
            errors.ambiguous(self.cut, errors.sees_a_shard(what, self.cut))
        return torch.Size([*self])[index]

    def __reversed__(self) -> Iterator[int]:
        return iter(self)

    def numel(self) -> int:
        return self[0]  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Size, (tuple(self),)

    def __repr__(self) -> str:
        return repr(self[:])


def dimensions(cut: Cut) -> int:
    """Those of the parameter. But torch's own code, which describes memory, is told the truth."""
    __tracebackhide__ = True
    callers = (
        module
        for frame, _ in traceback.walk_stack(sys._getframe())
        if not (module := frame.f_globals.get("__name__", "")).startswith(_GO_BETWEENS)
        and frame.f_code.co_name != "__torch_function__"
    )
    caller = next(callers, "")
    if caller == "torch.nn.init" and len(cut.shape) > 1:
        raise errors.ShapeError(errors.needs_the_whole("this initialiser", cut))
    return 1 if caller.startswith("torch.") else len(cut.shape)


def size(shard: torch.Tensor, cut: Cut, dim: int | None = None) -> Any:
    __tracebackhide__ = True
    shape = ShardShape(shard.shape)
    shape.cut = cut
    return shape if dim is None else shape[dim]
