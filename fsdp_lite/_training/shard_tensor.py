"""The tensor type of shards, which gives the plain result or refuses.

A shard has as many dimensions as its parameter, with its elements along the first. What is
computed from a shard is marked too, so the rules follow a value through any chain of operations.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .groups import collective_count
from .guards import PendingGrad, plain, unguarded
from .operations import Kind, Operation, classify
from .tags import (
    Cut,
    LocalNumber,
    OptimizerStep,
    Role,
    Tag,
    as_derived,
    as_reduced,
    refuse,
    refuse_pair,
    refuse_reduction,
)

_TAG = "_fsdp_lite_tag"
_SAVED_KEY = "_fsdp_lite_cut"  # on the plain tensor that a shard is pickled as
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_READS = {"item", "float", "tolist"}
_SHAPED_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class ShardTensor(torch.Tensor):
    """A shard, or a value that was computed from one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        if PendingGrad in types:
            return NotImplemented
        operation = classify(func)
        with unguarded():
            if operation.kind is Kind.UNRELATED or _compiler_is_looking():
                return func(*args, **(kwargs or {}))
            run = _run_batched if operation.batched else _run
            return run(func, operation, args, kwargs or {})

    @property
    def grad(self) -> torch.Tensor | None:
        """Skips the checks, which `zero_grad()` would pay for twice for each parameter."""
        with unguarded():
            return super().grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with unguarded() if value is None else contextlib.nullcontext():
            torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        saved = _rebuilt(self, plain(self).clone())
        if (tag := _tag_of(self)) and tag.role not in (Role.FLAT, Role.REDUCED):
            vars(saved)[_SAVED_KEY] = tag.cut.key
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copied = _rebuilt(self, plain(self).clone())
        vars(copied).update(copy.deepcopy(attributes(self), memo))
        tag = _tag_of(self)
        return copied if tag is None else mark(copied, as_derived(tag))

    def __repr__(self) -> str:  # type: ignore[override]
        tag = _tag_of(self)
        if tag is None or tag.role in (Role.FLAT, Role.REDUCED):
            return repr(plain(self))
        return f"Shard of {tag.cut.name!r} {tag.cut.shape}:\n{plain(self).reshape(-1)!r}"

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec) if spec or not plain(self).dim() else repr(self)


class _ShardShape(tuple[int, ...]):
    """Stands in for `torch.Size`, and keeps the padding from being read as a true size."""

    cut: Cut

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        size = torch.Size(self)[index]
        if isinstance(index, int) and index % len(self):
            refuse(f"the size of dimension {index}", self.cut)
        return size

    def numel(self) -> int:
        return torch.Size(self).numel()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Size, (tuple(self),)

    def __repr__(self) -> str:
        return repr(torch.Size(self))


def mark(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    """Makes this very object a ShardTensor, since optimizers hold parameters by identity."""
    cls = type(tensor)
    if cls is nn.Parameter:
        # As torch marks a subclass's parameters; `nn.Parameter(shard)` accepts no other way.
        cls, vars(tensor)["_is_param"] = torch.Tensor, True
    tensor.__class__ = _shard_class(cls)
    vars(tensor)[_TAG] = tag
    return tensor


def marked_alias(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    alias = torch.Tensor._make_subclass(ShardTensor, tensor)
    setattr(alias, _TAG, tag)
    return alias


@functools.cache
def _shard_class(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    if issubclass(cls, ShardTensor):
        return cls
    if cls is torch.Tensor:
        return ShardTensor
    return type(f"Shard{cls.__name__}", (ShardTensor, cls), {})


def plain_class(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    return cls.__bases__[-1] if issubclass(cls, ShardTensor) else cls


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user has set on a tensor."""
    found = vars(tensor).copy()
    for name in (_TAG, "_is_param"):
        found.pop(name, None)
    return found


def _compiler_is_looking() -> bool:
    """It describes each tensor that a module holds, shards included, and needs their true sizes."""
    return torch._guards.CompileContext.try_get() is not None


def _rebuilt(like: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(like, nn.Parameter):
        data = nn.Parameter(data, like.requires_grad)
    vars(data).update(attributes(like))
    return data


def _tag_of(value: object) -> Tag | None:
    tag: Tag | None = vars(value).get(_TAG) if isinstance(value, ShardTensor) else None
    if tag and tag.role is Role.REDUCED and tag.collectives != collective_count():
        return None
    return tag


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _replaced(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _marked(result: Any, tag: Tag) -> Any:
    """A shard that an operation returns as it was given keeps its tag."""
    for tensor in _tensors([result]):
        old = _tag_of(tensor)
        if type(tensor) in (torch.Tensor, ShardTensor) and (not old or old.role is Role.REDUCED):
            mark(tensor, tag)
    return result


class _Operands:
    """The tensors of one operation, checked against each other."""

    def __init__(self, values: Sequence[Any]) -> None:
        __tracebackhide__ = True
        self.all = [(tensor, _tag_of(tensor)) for tensor in _tensors(values)]
        tagged = [(tensor, tag) for tensor, tag in self.all if tag]
        held = [(tensor, tag) for tensor, tag in tagged if tag.role is not Role.REDUCED]
        reduced = [tag for _, tag in tagged if tag.role is Role.REDUCED]
        numbers = (value.tag for value in values if isinstance(value, LocalNumber))
        reduced += [tag for tag in numbers if tag.collectives == collective_count()]
        if held and reduced:
            refuse_reduction(reduced[0])
        self.shards = [(tensor, tag) for tensor, tag in held if tag.role is not Role.FLAT]
        self.tag = next((tag for _, tag in self.shards or tagged), None)

    def align(
        self, operation: Operation, out: Any = None
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Checks that the elements pair up. Returns what brings a 1-D operand into line, if any."""
        __tracebackhide__ = True
        shard, (cut, _, _) = self.shards[0]
        run = None
        for tensor, tag in self.all:
            if tag and tag.role is not Role.FLAT:
                if tag.cut.key != cut.key:
                    refuse_pair(cut, tag.cut)
            elif vars(tensor).get(_SAVED_KEY, cut.key) != cut.key:
                raise RuntimeError(
                    f"cannot combine this rank's shard of {cut.name!r} with a saved shard of "
                    "other elements. Let each rank load what it saved, or use save_checkpoint()."
                )
            elif tensor.shape == shard.shape or not tensor.dim():
                pass
            elif tensor.shape == (shard.numel(),):
                run = tensor.shape
            elif tensor.numel() != 1 and tensor is not out:
                refuse(f"{operation.name}() with a tensor of shape {tuple(tensor.shape)}", cut)
        if run is None:
            return None
        shape = run if self.all[0][0].shape == run else shard.shape
        return lambda t: t.view(shape) if t.shape != shape and t.shape in (run, shard.shape) else t


def _run(func: Callable[..., Any], operation: Operation, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    name, kind = operation.name, operation.kind
    operands = _Operands(args[:1] if name in _SHAPED_LIKE else (*args, *kwargs.values()))
    tag = operands.tag
    if tag is None:
        return func(*args, **kwargs)
    if not operands.shards or _takes_a_run(operation, operands, args):
        return _run_locally(func, operation, operands, args, kwargs)
    shard, cut = operands.shards[0][0], tag.cut
    if name in ("max", "min") and len(operands.all) > 1:
        kind = Kind.ELEMENTWISE
    if kind is Kind.DIMENSIONS:
        return len(cut.shape)
    if kind is Kind.SHAPE:
        shape = _ShardShape(shard.shape)
        shape.cut = cut
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return shape if dim is None else shape[dim]
    if kind is Kind.ALIAS:
        return _marked(func(*args, **kwargs), tag)
    _require_local_meaning(operation, operands, args, kwargs)
    pairs_elements = kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.RANDOM_FILL)
    if pairs_elements and (change := operands.align(operation, kwargs.get("out"))):
        args, kwargs = _replaced((args, kwargs), change)
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError) as error:
        if kind in (Kind.ELEMENTWISE, Kind.COLLECTIVE) or not _is_about_shapes(func, kind):
            raise
        refuse(f"{name}()", cut, error)
    for tensor in _tensors([result]):
        if kind is Kind.REDUCTION:
            if tensor.dim():
                refuse(f"{name}() along a dimension", cut)
            _marked(tensor, as_reduced(tag))
        elif kind is Kind.OTHER:
            refuse(f"{name}()", cut)
        elif kind is Kind.RESHAPE and tensor.dim() == 1:
            # A vector's flatten() returns the vector itself.
            result = _marked(tensor.view(-1), Tag(cut, Role.FLAT))
        elif tensor.shape == shard.shape:
            if not operation.writes:
                _marked(tensor, tag if kind in (Kind.RESHAPE, Kind.INDEX) else as_derived(tag))
        elif tensor.dim() == 1:
            _marked(tensor, Tag(cut, Role.FLAT))
        else:
            refuse(f"{name}()", cut)
    return result


def _takes_a_run(operation: Operation, operands: _Operands, args: Any) -> bool:
    """Whether the operation asks for a shard as the run of elements that it is."""
    shard, (cut, _, _) = operands.shards[0]
    if operation.name in ("matmul", "inner"):  # a local sum, as in `p @ p.grad`
        return [tag.cut for _, tag in operands.shards] == [cut, cut]
    if operation.name == "view" and isinstance(args[-1], torch.dtype):
        return args[-1].itemsize != shard.element_size()
    if operation.kind is not Kind.INDEX:
        return operation.kind is Kind.FLATTENING
    target, index = args[:2]
    if target is shard:
        is_mask = isinstance(index, torch.Tensor) and index.dtype == torch.bool
        return is_mask and len(operands.shards) == 1 and index.shape == (shard.numel(),)
    return bool(target.dim() == 1 and isinstance(index, slice))  # packing, as for an all-gather


def _is_about_shapes(func: Callable[..., Any], kind: Kind) -> bool:
    """Whether an error of `func` is likely the shard's doing, unlike one of `register_hook`."""
    return kind is not Kind.OTHER or hasattr(torch.ops.aten, classify(func).name)


def _require_local_meaning(
    operation: Operation, operands: _Operands, args: Any, kwargs: Any
) -> None:
    """Refuses, before anything is written, what is not right on each rank's elements alone."""
    __tracebackhide__ = True
    name, kind = operation.name, operation.kind
    cut, role, _ = operands.shards[0][1]
    if kind is Kind.OTHER and (operation.writes or kwargs.get("out") is not None):
        refuse(f"{name}()", cut)
    elif kind is Kind.RANDOM_FILL and role is Role.PARAMETER:
        refuse(f"{name}_()", cut)  # ranks with one seed would all draw the same numbers
    elif name in ("view_as", "reshape_as") and args[-1].dim() > 1 and not _tag_of(args[-1]):
        refuse(f"{name}() a matrix", cut)
    elif kind is Kind.INDEX:
        index, tag = args[1], _tag_of(args[1])
        is_mask = (
            isinstance(index, torch.Tensor)
            and (index.dtype, index.shape) == (torch.bool, args[0].shape)
            and (not tag or tag.cut.key == cut.key)
        )
        if not (is_mask or index is ... or (isinstance(index, slice) and index == slice(None))):
            refuse("indexing", cut)
        if not is_mask:
            operands.align(operation)
    elif name in _NORMS and role is Role.GRADIENT:
        raise RuntimeError(
            "this is one rank's shard of a gradient, so its norm is not the gradient's. Use "
            "model.clip_grad_norm_(max_norm), which returns the total norm, or look inside "
            "FSDP.summon_full_params(model, with_grads=True)."
        )
    elif kind is Kind.COLLECTIVE and role is not Role.DERIVED:
        ranks = set(dist.get_process_group_ranks(kwargs.get("group") or dist.group.WORLD))
        if len(ranks.intersection(dist.get_process_group_ranks(cut.groups.shard))) > 1:
            raise RuntimeError(
                f"{name}() would mix different shards of {cut.name!r}. Leave it out: FSDP "
                "keeps parameters and gradients in step itself."
            )


def _run_locally(
    func: Callable[..., Any], operation: Operation, operands: _Operands, args: Any, kwargs: Any
) -> Any:
    """Anything goes on what is plainly this rank's own, but the result stays marked as such."""
    assert operands.tag is not None
    tag = operands.tag
    if operands.shards:
        shards = {id(shard) for shard, _ in operands.shards}
        args, kwargs = _replaced((args, kwargs), lambda t: t.reshape(-1) if id(t) in shards else t)
        tag = Tag(tag.cut, Role.FLAT)
    result = func(*args, **kwargs)
    if operation.kind is Kind.COLLECTIVE and tag.role is Role.REDUCED:
        vars(operands.all[0][0]).pop(_TAG, None)  # a group counts only its default backend's calls
    if operation.name in _READS and tag.role is Role.REDUCED and type(result) is float:
        number = OptimizerStep.read(result, tag)
        return result if operation.name == "float" else number  # which must be an exact float
    for tensor in _tensors([result]):
        _marked(tensor, tag if tensor.dim() else as_reduced(tag))
    return result


def _run_batched(func: Callable[..., Any], operation: Operation, args: Any, kwargs: Any) -> Any:
    """The `_foreach_` and `_fused_` forms: each position is checked as an operation of its own."""
    __tracebackhide__ = True
    values = [*args, *kwargs.values()]
    lists = [i for i, v in enumerate(values) if isinstance(v, list | tuple) and len(v)]
    values = [list(value) if i in lists else value for i, value in enumerate(values)]
    tags = []
    for position in range(min((len(values[i]) for i in lists), default=0)):
        row = [value[position] if i in lists else value for i, value in enumerate(values)]
        operands = _Operands(row)
        tags.append(operands.tag)
        if operands.shards:
            if operation.kind is Kind.OTHER:
                refuse(f"{operation.name}()", operands.shards[0][1].cut)
            _require_local_meaning(operation, operands, row, {})
            if change := operands.align(operation):
                for i in lists:
                    values[i][position] = _replaced(row[i], change)
    result = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if func is torch._amp_foreach_non_finite_check_and_unscale_:
        # GradScaler must skip the step on all ranks when one of them holds an overflow.
        for groups in dict.fromkeys(tag.cut.groups for tag in tags if tag):
            groups.all_reduce(args[1], dist.ReduceOp.MAX)
    if not operation.writes:
        for tensor, tag in zip(result, tags, strict=True):
            if tag:
                _marked(tensor, as_derived(tag) if tensor.dim() else as_reduced(tag))
    return result
