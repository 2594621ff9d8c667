"""The type of sharded parameters, their gradients and their optimizer state.

An FSDPTensor has the whole tensor's shape and meaning. Its *run* is to it what a storage is to a
plain tensor: a flat sequence of elements that views share, of which this rank holds one shard. So
taking a view costs no communication, and a write through a view reaches the run.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import nn

from .._boxes import Shape, chunks
from . import dispatch, engine, order
from .copies import Copies, WatchedCopy, lend
from .cut import Cut, Edges
from .gathered import GatheredTensor
from .guards import settled, unguarded

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

MOVE_BEFORE_WRAPPING = (
    "Move and cast a model before wrapping it, and set its weights with copy_(), inside "
    "FSDP.summon_full_params() or with load_full_state_dict()."
)


@dataclass
class Writes:
    """What the runs of a flat's parameters, or of its gradients, have in common."""

    is_of_gradients: bool = False
    count: int = 0  # since the flat's last gather; the ranks compare it at the next
    are_summoned: bool = False  # their values are in plain copies for now
    copies: Copies = field(default_factory=Copies)


@dataclass(eq=False, slots=True)
class Run:
    """The elements behind an FSDPTensor and its views."""

    shard: torch.Tensor  # flat and plain
    cut: Cut
    writes: Writes | None = None  # None for a result that is not in a model
    copies: Copies | None = None  # unless it is a parameter; they matter only while it is used
    origin: int = 0  # see `scalars`
    is_blank: bool = False  # a gradient that other ranks may lack: see PendingGrad._discard

    @property
    def is_parameter(self) -> bool:
        return self.writes is not None and not self.writes.is_of_gradients

    def note_use(self) -> None:
        """Lets the ranks find out if their shards were not made together."""
        self.cut.ledger.add(self.origin)

    def note_write(self, origin: int) -> None:
        """Lets the ranks find out if some leave it out, or write something else."""
        self.cut.ledger.add(origin)
        if self.writes is not None:
            self.writes.count += 1

    def clone(self) -> Run:
        return Run(self.shard.clone(), self.cut, origin=self.cut.ledger.origin(self.origin))

    def join(self, cut: Cut) -> None:
        """Gives a run that was unpickled the live cut that it lines up with."""
        cut.ledger.add(self.cut.ledger.take())
        self.cut = cut

    def gather(self, call: str) -> torch.Tensor:
        """The flattened whole, for the operator or method of that name. Every rank calls it."""
        self.require_current()
        self.note_use()
        return self.cut.gather(self.shard, order.tensor_step(call, self.cut.name))

    def has_cut(self, cut: Cut) -> bool:
        return self.cut is cut or self.cut == cut

    def watch(self, copy: torch.Tensor) -> None:
        """Makes a write to the copy an error, at the next use of the run."""
        if self.writes is not None and self.is_parameter:
            self.writes.copies.watch(self.cut.name, copy)
        else:
            self.copies = self.copies or Copies()
            self.copies.watch(
                self.cut.name if self.writes is None else f"{self.cut.name}.grad", copy
            )

    def require_current(self) -> None:
        if self.copies is not None:
            self.copies.require_unwritten(thoroughly=False)
        if self.writes is not None and self.writes.are_summoned:
            raise RuntimeError(
                f"this reference to {self.cut.name!r} or its gradient was taken before "
                "summon_full_params() or apply() began, and would miss what is written inside. "
                "Take it from the module again, or use it afterwards."
            )


class View(NamedTuple):
    """How a tensor lies in its run. Pickles hold these fields, so they must not change."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def within(self, elements: torch.Tensor) -> torch.Tensor:
        """This view of a flat plain tensor that stands for the run."""
        if elements.dtype != self.dtype:
            raw = elements.view(torch.uint8)
            elements = raw[: len(raw) - len(raw) % self.dtype.itemsize].view(self.dtype)
        view = elements.as_strided(self.shape, self.strides, self.offset)
        if self.is_conj:
            view = view.conj()
        return view._neg_view() if self.is_neg else view


class FSDPTensor(torch.Tensor):
    """A whole tensor, of which this rank holds a part. See `dispatch` for its operators."""

    _run: Run
    _is_whole_run: bool  # it has each element of the run once, in order and in the run's dtype

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(run: Run, shape: Sequence[int]) -> FSDPTensor:
        shard = run.shard
        tensor = torch.Tensor._make_wrapper_subclass(
            FSDPTensor, shape, dtype=shard.dtype, device=shard.device
        )
        tensor._run, tensor._is_whole_run = run, True
        return tensor

    @staticmethod
    def view_of(run: Run, view: View) -> FSDPTensor:
        shard = run.shard
        tensor = torch.Tensor._make_wrapper_subclass(
            FSDPTensor, view.shape, view.strides, view.offset, dtype=view.dtype, device=shard.device
        )
        torch._C._set_conj(tensor, view.is_conj)
        torch._C._set_neg(tensor, view.is_neg)
        tensor._run = run
        tensor._is_whole_run = bool(
            view.dtype == shard.dtype
            and tensor.numel() == run.cut.edges.numel
            and tensor.is_contiguous()
            and not (view.is_conj or view.is_neg)
        )
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        __tracebackhide__ = True
        return dispatch.run(func, args, kwargs or {})

    # What torch does without an operator.

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """As on a plain tensor, earlier aliases keep the old values, and `value` becomes one."""
        old, new = self._run, whole_run(value)
        old.require_current()
        was, now = ((tuple(t.shape), t.dtype, str(t.device)) for t in (self, value))
        is_in_model = old.writes is not None
        lines_up = new is not None and new.cut == old.cut
        if not self._is_whole_run or (was != now and (is_in_model or not lines_up)):
            raise RuntimeError(
                f"cannot assign a tensor of {now} to `.data` of {old.cut.name!r}, which is {was}. "
                f"{MOVE_BEFORE_WRAPPING}"
            )
        if new is None or not lines_up:
            new = Run(torch.empty_like(old.shard), old.cut)
            FSDPTensor.of(new, self.shape).copy_(value.detach())
        if was != now:
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._run = new
        if old.writes is not None:
            new.writes = old.writes
            new.note_write(old.cut.ledger.origin(old.cut.name, new.origin))
            old.writes.copies.forgive(old.cut.name)
            if not isinstance(value, FSDPTensor):
                new.watch(value)

    def tolist(self) -> Any:
        return dispatch.gather(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy. It is watched too, since `torch.from_numpy` ignores that flag."""
        with torch.inference_mode(False):
            elements = lend(self._run.gather("numpy"))
            self._run.watch(elements)
            whole = View.of(self).within(elements).detach()
        array = whole.requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        _refuse_memory("data_ptr", self._run.cut.name)

    def untyped_storage(self) -> torch.UntypedStorage:
        """It has no memory, and refuses to be read or written. torch.compile needs its size."""
        storage = super().untyped_storage()
        storage.__class__ = _NoStorage
        vars(storage)["name"] = self._run.cut.name
        return storage

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse_memory("__dlpack__", self._run.cut.name)

    def share_memory_(self) -> NoReturn:
        _refuse_memory("share_memory_", self._run.cut.name)

    def apply_(self, function: object) -> NoReturn:
        _refuse_memory("apply_", self._run.cut.name)

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so one rank can print."""
        run = self._run
        span = run.cut.edges.span
        if not self._is_whole_run:
            return (
                f"FSDPTensor(shape={tuple(self.shape)}, a view of {run.cut.name!r}, whose values "
                "tolist() gives if every rank calls it)"
            )
        return (
            f"FSDPTensor(shape={tuple(self.shape)}, from {run.cut.name!r}, of whose elements this "
            f"rank holds [{span.start}:{span.stop}]: {run.shard!r})"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.dim() else format(repr(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        run = self._run
        if id(run) not in memo:  # views stay views of each other
            memo[id(run)] = run.clone()
        copied = FSDPTensor.view_of(memo[id(run)], View.of(self))
        copied.requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(saved_attributes(self), memo))
        return copied

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Holds this rank's shard and says which it is, so that saving needs no other rank."""
        run = self._run.clone()
        place = tuple(run.cut.edges), run.cut.name, tuple(View.of(self))
        return unpickle, (run.shard, *place, self.requires_grad, saved_attributes(self), run.origin)

    # For torch.distributed.checkpoint: see _Checkpointable in torch/distributed/_checkpointable.py.

    def __create_write_items__(self, fqn: str, object: torch.Tensor) -> list[WriteItem]:
        from torch.distributed.checkpoint import metadata, planner  # which take long to import

        properties = metadata.TensorProperties(self.dtype, requires_grad=self.requires_grad)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, box.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(box, properties, self.shape),
            )
            for box in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in self._boxes()]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        boxes = self._boxes()
        parts = local_shard(self).split([math.prod(sizes) for _, sizes in boxes])
        views: dict[Shape, torch.Tensor] = {
            offsets: part.view(sizes) for (offsets, sizes), part in zip(boxes, parts, strict=True)
        }
        return views[tuple(index.offset or ())]

    def _boxes(self) -> list[tuple[Shape, Shape]]:
        start = self._run.cut.edges.span.start
        return list(chunks(tuple(self.shape), start, start + len(local_shard(self))))

    # For torch.compile: see is_traceable_wrapper_subclass in torch/utils/_python_dispatch.py.

    @property
    def _shard(self) -> torch.Tensor:
        return self._run.shard

    def _stable_hash_for_caching(self) -> NoReturn:
        """Keeps a graph out of the disk cache. torch would log that a group has no pickle."""
        from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

        raise BypassAOTAutogradCache("an FSDPTensor belongs to the process groups of one job")

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Cut, View]]:
        return ["_shard"], (self._run.cut, View.of(self)._replace(shape=(), strides=()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor],
        context: tuple[Cut, View],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> FSDPTensor:
        cut, view = context
        view = view._replace(shape=tuple(shape), strides=tuple(strides))
        return FSDPTensor.view_of(Run(inner["_shard"], cut), view)


class _NoStorage(torch.UntypedStorage):
    """What torch keeps in place of an FSDPTensor's memory."""

    name: str

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse_memory("untyped_storage", self.name)

    data_ptr = copy_ = fill_ = resize_ = __getitem__ = __setitem__ = _refuse


def _refuse_memory(method: str, name: str) -> NoReturn:
    raise RuntimeError(
        f"{method}() needs the memory of {name!r}, of which this rank holds only a part. Use "
        "fsdp_lite.local_shard(tensor) for that part, or work inside "
        "FSDP.summon_full_params(model) on every rank."
    )


@functools.cache
def guard_data_of_plain_tensors() -> torch.library.Library:
    """Refuses `plain.data = sharded`, which would leave `plain` with no memory.

    That statement calls no method of ours. But VariableHooks::set_data, in torch's
    csrc/autograd/variable.cpp, calls this operator, and only subclasses and modes have this key.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: torch.Tensor, value: torch.Tensor) -> object:
        if isinstance(value, FSDPTensor) and not isinstance(target, FSDPTensor):
            raise RuntimeError(
                f"`.data` of a plain tensor cannot be one that is sharded like "
                f"{value._run.cut.name!r}. Use copy_(), or work inside "
                "FSDP.summon_full_params(model) on every rank."
            )
        with unguarded():
            return operator.decompose(target, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, is_compatible, "PythonTLSSnapshot")
    return library


def hide_from_compiler() -> None:
    """When compiled code falls back to eager on an FSDPTensor, its insides must not be traced."""
    setter = vars(FSDPTensor)["data"].fset
    engine.never_compile(FSDPTensor.__torch_dispatch__, setter, dispatch.gather)
    engine.never_compile(FSDPTensor.of, FSDPTensor.view_of, WatchedCopy.on_drop)


def whole_run(value: object) -> Run | None:
    """The run of an FSDPTensor that has each of its elements once and in order, else None."""
    if isinstance(value, FSDPTensor) and value._is_whole_run:
        return value._run
    return None


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements of a parameter, a gradient or optimizer state, without communication.

    The result is a flat plain tensor, perhaps empty, that shares their memory and records no
    gradient. Of a tensor that is not sharded, as under NO_SHARD, it has every element.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"local_shard() takes a tensor, not {type(tensor).__name__}")
    tensor = settled(tensor)
    if run := whole_run(tensor):
        run.require_current()
        return run.shard.detach()
    if isinstance(tensor, FSDPTensor) or type(tensor) is GatheredTensor:
        raise ValueError(
            "this tensor is a slice, a rearrangement or a reduction of a sharded one, and has no "
            "shard of its own. Call local_shard() on the parameter or gradient, and compute from "
            "what it returns."
        )
    if not tensor.is_contiguous():
        raise ValueError("local_shard() needs a contiguous tensor, to share its memory")
    return tensor.detach().view(-1)


def become_sharded(parameter: torch.Tensor, run: Run) -> None:
    """Turns this very object into an FSDPTensor, since optimizers and modules hold it by identity.

    `torch.utils.swap_tensors` would refuse a parameter that an RNN refers to weakly, or that the
    graph of an earlier forward still holds.
    """
    sharded = FSDPTensor.of(run, parameter.shape).requires_grad_(parameter.requires_grad)
    # `_is_param` is how a tensor of another type passes isinstance(..., nn.Parameter).
    vars(parameter).update(vars(sharded), _is_param=True)
    parameter.__class__, sharded.__class__ = _sharded_class(type(parameter)), torch.Tensor
    torch._C._swap_tensor_impl(parameter, sharded)


def attributes(tensor: torch.Tensor) -> dict[str, object]:
    """What the user has set on a tensor."""
    found = saved_attributes(tensor)
    found.pop("_is_param", None)
    return found


def unpickle(
    shard: torch.Tensor,
    edges: tuple[int, ...],
    name: str,
    view: tuple[Any, ...],
    requires_grad: bool,
    own_attributes: dict[str, object],
    origin: int = 0,
) -> FSDPTensor:
    """Users' files name this function and its module, so neither may move or change."""
    run = Run(shard, Cut(Edges(*edges), None, shard.device, name), origin=origin)
    tensor = FSDPTensor.view_of(run, View(*view))
    vars(tensor).update(own_attributes)
    tensor.requires_grad_(requires_grad)
    return tensor


torch.serialization.add_safe_globals([unpickle])


def saved_attributes(tensor: torch.Tensor) -> dict[str, object]:
    """What the user has set on a tensor, and its mark as a parameter."""
    found = vars(tensor).copy()
    found.pop("_run", None)
    found.pop("_is_whole_run", None)
    return found


@functools.cache
def _sharded_class(cls: type[torch.Tensor]) -> type[FSDPTensor]:
    if cls in (nn.Parameter, torch.Tensor):
        return FSDPTensor
    return type(f"FSDP{cls.__name__}", (FSDPTensor, cls), {})
