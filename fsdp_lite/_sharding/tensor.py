"""ShardedTensor: a layout, and the part of the whole that this rank holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, overload

import torch
import torch.distributed as dist
from torch import Tensor

from . import elementwise
from .elementwise import refuse_partial, unsupported
from .layout import DimsMapping, Layout, as_shape
from .move import as_bytes, move, take_local, unshared
from .placements import REPLICATE, ChunkShardingSpec, Placement, ProcessMesh, Shard, as_int
from .random_fill import fill_random
from .world import check_in_world, default_group, locate

Spec = ChunkShardingSpec | ProcessMesh


@dataclass(frozen=True, eq=False)
class LocalShard:
    """`tensor` is the part of the whole that starts at `offsets`. Writing to it changes it."""

    tensor: Tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class ShardedTensor:
    """A tensor spread over ranks. Every rank of the world makes the same calls on it.

    It is no `torch.Tensor` and records no gradients: `fsdp_lite.spmd` computes with it.
    """

    _local: Tensor  # contiguous; empty on a rank that the mesh leaves out
    _layout: Layout
    _pickled_by: int | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "build a ShardedTensor with shard_tensor(), ShardedTensor.from_local() "
            "or a constructor in fsdp_lite.sharded_tensor"
        )

    @classmethod
    def _wrap(cls, local: Tensor, layout: Layout) -> ShardedTensor:
        self = object.__new__(cls)
        self._local, self._layout = local, layout
        return self

    @classmethod
    def from_local(
        cls,
        local: Tensor,
        mesh: Spec,
        placements: Sequence[Placement] | None = None,
        *,
        size: Sequence[int] | None = None,
    ) -> ShardedTensor:
        """Wrap what each rank already has. `size` is the whole's, needed if anything is split."""
        _check_plain(local, "from_local")
        layout, device = locate(mesh, placements, as_shape(local.shape if size is None else size))
        if size is None and layout.mesh_dims(Shard):
            raise TypeError("from_local cannot tell the whole size from one shard: pass size=")
        rank = default_group().rank()
        box = layout.box(rank)
        if box is not None and local.shape != box.sizes:
            raise ValueError(
                f"rank {rank} holds shape {box.sizes} of a {layout.shape} tensor placed as "
                f"{list(layout.placements)}, but from_local got {tuple(local.shape)}"
            )
        local = local.detach() if box else local.new_empty(0)
        return cls._wrap(local.to(device).resolve_conj().resolve_neg().contiguous(), layout)

    @property
    def mesh(self) -> ProcessMesh:
        return self._layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._layout.placements

    @property
    def dims_mapping(self) -> DimsMapping:
        """Per tensor dim, the mesh dim that splits it: -1 for none, a tuple for several."""
        return self._layout.dims_mapping

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._layout.shape)

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    @property
    def device(self) -> torch.device:
        return self._local.device

    @property
    def is_meta(self) -> bool:
        return self._local.is_meta

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise unsupported("requires_grad=True")

    @property
    def data(self) -> ShardedTensor:
        return self

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        if dim is not None and not -self.ndim <= dim < self.ndim:
            raise IndexError(f"dim {dim} is out of range for shape {self._layout.shape}")
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    ndimension = dim

    def numel(self) -> int:
        return math.prod(self._layout.shape)

    def local_shards(self) -> list[LocalShard]:
        """This rank's shard, which may be empty. A rank that is left out has none."""
        box = self._layout.box(default_group().rank())
        return [LocalShard(self._local, box.offsets, box.sizes)] if box else []

    def full_tensor(self) -> Tensor:
        """A copy of the whole on every rank, those that are left out too."""
        target = self._layout.replicated()
        if len(self.mesh.ranks) < (size := default_group().size()):
            target = Layout(ProcessMesh(range(size)), (REPLICATE,), target.shape)
        return unshared(move(self._local, self._layout, target), self._local)

    def reshard(
        self, mesh: Spec | Sequence[Placement] | None = None, placements: Any = None
    ) -> ShardedTensor:
        """A copy in another layout: `(placements)`, `(mesh, placements)` or `(spec)`."""
        if placements is None and not isinstance(mesh, Spec):
            mesh, placements = None, mesh
        target, device = locate(self.mesh if mesh is None else mesh, placements, self._layout.shape)
        local = move(self._local, self._layout, target).to(device)
        return self._wrap(unshared(local, self._local), target)

    def uniform_(
        self, a: float = 0.0, b: float = 1.0, *, generator: torch.Generator | None = None
    ) -> ShardedTensor:
        refuse_partial(self, "uniform_")
        fill_random(
            self._local, self._layout, lambda t, g: t.uniform_(a, b, generator=g), generator
        )
        return self

    def normal_(
        self, mean: float = 0.0, std: float = 1.0, *, generator: torch.Generator | None = None
    ) -> ShardedTensor:
        refuse_partial(self, "normal_")
        fill_random(
            self._local, self._layout, lambda t, g: t.normal_(mean, std, generator=g), generator
        )
        return self

    def any(self) -> Tensor:
        """Whether any element of the whole is true; the same answer on every rank."""
        refuse_partial(self, "any")
        found = self._local.any().to(torch.int32)
        dist.all_reduce(found)
        return found > 0

    def new_tensor(self, data: Any, **options: Any) -> Tensor:
        return self._local.new_tensor(data, **options)

    def __repr__(self) -> str:
        return (
            f"ShardedTensor(shape={self._layout.shape}, dtype={self.dtype}, mesh={self.mesh}, "
            f"placements={list(self.placements)}, device='{self.device}')"
        )

    def __getstate__(self) -> tuple[Tensor, Layout, int | None]:
        rank = dist.get_rank() if dist.is_initialized() else self._pickled_by
        return self._local, self._layout, rank

    def __setstate__(self, state: tuple[Tensor, Layout, int | None]) -> None:
        self._local, self._layout, self._pickled_by = _, layout, owner = state
        rank = dist.get_rank() if dist.is_initialized() else owner
        if rank is None or owner is None or rank == owner:
            return
        if layout.box(rank) != layout.box(owner) or layout.is_partial:
            raise ValueError(
                f"rank {rank} cannot load a ShardedTensor that rank {owner} pickled, which holds "
                "only that rank's shard: save or send its full_tensor(), or one file per rank"
            )

    def __len__(self) -> int:
        return self.size(0)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            raise unsupported(f"Tensor.{name}")
        raise AttributeError(f"'ShardedTensor' object has no attribute {name!r}")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", repr(function))
        if getattr(function, "__module__", None) == "torch.nn.init":
            # Run torch's own body, which takes the fans from the whole shape.
            tensor = kwargs["tensor"]
            function(**{**kwargs, "tensor": _WithoutHook(tensor)})
            return tensor
        if function in elementwise.FUNCTIONS:
            return elementwise.apply(cls, function, name, args, kwargs)
        if name in elementwise.METHODS and function is getattr(Tensor, name):
            if name.endswith("_") and not name.endswith("__"):
                raise unsupported(f"being written into a plain tensor by {name}")
            return elementwise.apply(cls, function, name, args, kwargs)
        raise unsupported(torch.overrides.resolve_name(function) or name)


class _WithoutHook:
    """Stands for a ShardedTensor, but does not send torch back to `__torch_function__`."""

    def __init__(self, tensor: ShardedTensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._tensor, name)


def _applied(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda *args, **kwargs: elementwise.apply(ShardedTensor, function, name, args, kwargs)


def _refused(what: str) -> Callable[..., NoReturn]:
    def method(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(what)

    return method


for _name in elementwise.METHODS:
    setattr(ShardedTensor, _name, _applied(_name))
# Python looks these up on the type, so __getattr__ never hears of them.
for _name, _what in {
    "__array__": "conversion to numpy",
    "__bool__": "bool()",
    "__float__": "float()",
    "__getitem__": "indexing",
    "__int__": "int()",
    "__iter__": "iteration",
    "__matmul__": "matmul (@)",
    "__floordiv__": "//",
    "__mod__": "%",
    "__rmatmul__": "matmul (@)",
    "__setitem__": "indexing",
}.items():
    setattr(ShardedTensor, _name, _refused(_what))


def shard_tensor(
    tensor: Tensor,
    mesh: Spec,
    placements: Sequence[Placement] | None = None,
    *,
    src_rank: int | None = 0,
) -> ShardedTensor:
    """Spread a copy of `tensor`. Every rank passes one of the same shape and dtype.

    The values are those of rank `src_rank`. With None each rank cuts its shard from its own
    tensor, with no collective, and the caller vouches that they are equal.
    """
    _check_plain(tensor, "shard_tensor")
    layout, device = locate(mesh, placements, tuple(tensor.shape))
    whole = tensor.detach()
    if src_rank is None:
        return ShardedTensor._wrap(unshared(take_local(whole, layout).to(device), whole), layout)
    check_in_world(as_int(src_rank, "src_rank"), "src_rank")
    is_source = default_group().rank() == src_rank
    if layout.parts == 1 and len(layout.mesh.ranks) == default_group().size():
        # Scattering would pack one copy per rank.
        copy = torch.empty(whole.shape, dtype=whole.dtype, device=device or whole.device)
        dist.broadcast(as_bytes(copy.copy_(whole) if is_source else copy), src_rank)
        return ShardedTensor._wrap(take_local(copy, layout), layout)
    source = Layout(ProcessMesh([src_rank]), (REPLICATE,), layout.shape)
    local = move((whole if is_source else whole.new_empty(0)).to(device), source, layout)
    return ShardedTensor._wrap(unshared(local, whole), layout)


def _check_plain(tensor: Any, caller: str) -> None:
    if isinstance(tensor, ShardedTensor):
        raise TypeError(f"{caller} got a ShardedTensor: use its reshard()")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller} takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta:
        kind = "meta" if tensor.is_meta else tensor.layout
        raise TypeError(f"{caller} takes a dense tensor that has values, not a {kind} one")
