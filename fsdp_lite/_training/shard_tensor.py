"""The tensor type of shards, which puts each operation on them through `shard_rules`.

A shard is flat, but reports its parameter's number of dimensions. What is computed from a shard is
marked too, so the rules follow a value through any chain of operations.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree as pytree

from . import shard_errors as errors
from . import shard_shape, watch
from .guards import PendingGrad, plain, unguarded
from .operations import Kind, Operation, classify
from .shard_rules import Call, common_cut, in_model, tensors_among
from .tags import (
    IN_MODEL,
    REDUCED,
    SAVED_KEY,
    SHARDS,
    TAG,
    Exchanges,
    LocalNumber,
    Role,
    Tag,
    tag_of,
)


class ShardTensor(torch.Tensor):
    """A shard, or a value that was computed from one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling():
            if not _compiles_one_graph():
                return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
            with unguarded():
                return func(*args, **(kwargs or {}))
        if PendingGrad in types:
            return NotImplemented
        operation = classify(func)
        with unguarded():
            if operation.kind is Kind.UNRELATED or _compiler_is_looking():
                return func(*args, **(kwargs or {}))
            if isinstance(func, torch._ops.OpOverload) and not torch.is_grad_enabled():
                return _run_compiled(func, args, kwargs or {})
            run = _run_batched if operation.batched else _run
            return run(func, operation, args, kwargs or {})

    @property
    def grad(self) -> torch.Tensor | None:
        """Skips the checks, which `zero_grad()` would pay for twice for each parameter."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(getattr)(self, "grad")  # type: ignore[no-any-return]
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
        if (tag := tag_of(self)) and tag.role in SHARDS:
            vars(saved)[SAVED_KEY] = tag.cut.key
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copied = _rebuilt(self, plain(self).clone())
        vars(copied).update(copy.deepcopy(attributes(self), memo))
        if tag := tag_of(self):
            mark(copied, tag._replace(role=Role.DERIVED) if tag.role in IN_MODEL else tag)
        return copied

    def __repr__(self) -> str:  # type: ignore[override]
        tag = tag_of(self)
        if tag is None or tag.role not in SHARDS:
            return repr(plain(self))
        return f"Shard of {tag.cut.name!r} {tag.cut.shape}:\n{plain(self)!r}"

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec) if spec or not plain(self).dim() else repr(self)


def mark(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    """Makes this very object a ShardTensor, since optimizers hold parameters by identity."""
    cls = type(tensor)
    if cls is nn.Parameter:
        # As torch marks a subclass's parameters; `nn.Parameter(shard)` accepts no other way.
        cls, vars(tensor)["_is_param"] = torch.Tensor, True
    tensor.__class__ = _shard_class(cls)
    vars(tensor)[TAG] = tag
    return tensor


def marked_alias(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    alias = torch.Tensor._make_subclass(ShardTensor, tensor)
    setattr(alias, TAG, tag)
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
    for name in (TAG, "_is_param"):
        found.pop(name, None)
    return found


def _compiles_one_graph() -> bool:
    """With `fullgraph=True`, the compiler cannot stop for our checks."""
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)


# What torch.compiler.assume_constant_result() does, which would import the compiler.
vars(_compiles_one_graph)["_dynamo_marked_constant"] = True


def _compiler_is_looking() -> bool:
    """It describes each tensor that a module holds, shards included, and needs their true sizes."""
    return torch._guards.CompileContext.try_get() is not None


def _rebuilt(like: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(like, nn.Parameter):
        data = nn.Parameter(data, like.requires_grad)
    vars(data).update(attributes(like))
    return data


def _retag(tensor: torch.Tensor, tag: Tag | None) -> None:
    if tag is None:
        vars(tensor).pop(TAG, None)
    elif type(tensor) in (torch.Tensor, ShardTensor):
        mark(tensor, tag)


def _mark_results(call: Call, result: Any) -> None:
    __tracebackhide__ = True
    for target in call.targets:
        if not in_model(target):
            _mark_written(target, call.tag_for(target))
    for tensor in tensors_among([result]):
        if not any(tensor is operand for operand in call.tensors):
            _retag(tensor, call.tag_for(tensor))


def _mark_written(target: torch.Tensor, tag: Tag | None) -> None:
    """The user's own tensor stays plain, unless it now holds a reduction or a flaw."""
    old, flaw = tag_of(target), tag.flaw if tag else ""
    if old and old.role not in REDUCED:
        _retag(target, old._replace(flaw=flaw))
    else:
        _retag(target, tag if tag and (flaw or tag.role in REDUCED) else None)
    if flaw and target._base is not None:
        _mark_written(target._base, tag)


def _read(number: Any, operation: Operation, tag: Tag) -> Any:
    """Follows a sum that an optimizer reads, and reports it: `float()` leaves nothing to follow."""
    __tracebackhide__ = True
    if tag.role is not Role.SUM or type(number) is not float or not (steps := watch.running()):
        return number
    optimizer = type(steps[-1].optimizer).__name__
    errors.ambiguous(tag.cut, errors.read_by_optimizer(optimizer, tag.cut))
    return number if operation.name == "float" else LocalNumber.of(number, tag)


def _run(func: Callable[..., Any], operation: Operation, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    kind = operation.kind
    if kind is Kind.ELEMENTWISE and (cut := common_cut((*args, *kwargs.values()))):
        result = func(*args, **kwargs)
        for tensor in () if operation.writes else tensors_among([result]):
            if type(tensor) is torch.Tensor and TAG not in vars(tensor):
                mark(tensor, Tag(cut, Role.DERIVED))
        return result
    tag = tag_of(args[0]) if args else None
    if kind in (Kind.DIMENSIONS, Kind.SHAPE):
        if tag is None or tag.role not in SHARDS:
            return func(*args, **kwargs)
        if kind is Kind.DIMENSIONS:
            return shard_shape.dimensions(tag.cut)
        return shard_shape.size(args[0], tag.cut, *args[1:], **kwargs)
    if kind is Kind.ALIAS:
        alias = func(*args, **kwargs)
        _retag(alias, tag)
        return alias
    call = Call(operation, args, kwargs)
    call.check()
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        call.explain(error)
        raise
    if kind is Kind.EXCHANGE:
        Exchanges.seen += 1
        return result
    if kind is Kind.RESHAPE and args and result is args[0] and result.dim():
        result = result.view(result.shape)  # flatten() of a vector is the vector itself
    _mark_results(call, result)
    return _read(result, operation, tag) if tag else result


def _run_compiled(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs an operator of a compiled graph, where torch's own checks accept no subclass."""
    alias = functools.partial(torch.Tensor._make_subclass, torch.Tensor)  # detach() is checked too
    args, kwargs = pytree.tree_map_only(ShardTensor, alias, (args, kwargs))
    return func(*args, **kwargs)


def _run_batched(func: Callable[..., Any], operation: Operation, args: Any, kwargs: Any) -> Any:
    """The `_foreach_` and `_fused_` forms: each position is checked as an operation of its own."""
    __tracebackhide__ = True
    values = [*args, *kwargs.values()]
    lists = {i for i, value in enumerate(values) if isinstance(value, list | tuple) and len(value)}
    calls = [
        Call(operation, [v[position] if i in lists else v for i, v in enumerate(values)], {})
        for position in range(min((len(values[i]) for i in lists), default=0))
    ]
    for call in calls:
        call.check()
    result = func(*args, **kwargs)
    if func is torch._amp_foreach_non_finite_check_and_unscale_:
        # GradScaler must skip the step on all ranks when one of them holds an overflow.
        tags = (tag for grad in args[0] if (tag := tag_of(grad)))
        for groups in dict.fromkeys(tag.cut.groups for tag in tags):
            groups.all_reduce(args[1], dist.ReduceOp.MAX)
    for position, call in enumerate(calls):
        _mark_results(call, None if operation.writes else result[position])
    return result
