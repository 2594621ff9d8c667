"""Runs torch's operators on FSDPTensors, so that each gives the plain result.

view          makes another FSDPTensor on the same run
elementwise   runs on the shards, if its operands line up or are single numbers
reduction     to one number: runs on the shards, and the ranks combine their parts (`reductions`)
any other     gathers its operands and runs on the wholes. A new result stays whole, since it may
              depend on this rank's data. A write keeps each rank's part of the first rank's result.

The last way is right for every operator. The others only save communication.

Even those need our code at each call, to note the scalars and the writes. So torch.compile must
break its graph at each operator, except in a step whose scalars `optimizers` has noted for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake

from . import engine, order, reductions
from . import fsdp_tensor as types
from .cut import Cut
from .gathered import mark, mark_with_bases, tensors_among
from .guards import unguarded
from .operators import Kind, Operator, describe

if TYPE_CHECKING:
    from .fsdp_tensor import FSDPTensor, Run

Args = Sequence[Any]
Kwargs = dict[str, Any]

aten = torch.ops.aten

_NOT_IN_A_GRAPH = (
    "an operation on a sharded parameter, gradient or state cannot be part of a compiled graph, "
    "where FSDP could not check that all ranks do the same. Leave out fullgraph=True, or pass the "
    "compiled function this rank's elements, fsdp_lite.local_shard(tensor)."
)
_FLAT_FORMATS = (None, torch.preserve_format, torch.contiguous_format)
_FILLS = ("fill", "fill_", "masked_fill", "masked_fill_")  # their value may have no dimension
_ZEROING = (aten.zero_.default, aten._foreach_zero_.default)


def run(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    __tracebackhide__ = True
    operator = describe(func)
    kind = operator.kind
    if kind is Kind.COMPOSITE:
        return func.decompose(*args, **kwargs)
    with unguarded():
        sharded = _sharded_among(args, kwargs)
        if _is_traced(sharded[0]) and engine.is_building_graph() and not order.is_step_checked():
            raise NotImplementedError(_NOT_IN_A_GRAPH)  # see run_node in torch/_dynamo/utils.py
        if kind is Kind.ELEMENTWISE:
            if like := _common_layout((*args, *kwargs.values()), operator, args, kwargs):
                return _run_on_shards(func, operator, args, kwargs, like)
        elif kind is Kind.BATCHED:
            return _run_batched(func, operator, args, kwargs)
        elif kind is Kind.VIEW:
            return _view(func, args, kwargs)
        elif kind is Kind.FACTORY:
            return func(args[0]._run.shard.new_empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
        if _is_traced(sharded[0]):
            raise NotImplementedError(_NOT_IN_A_GRAPH)
        for tensor in sharded:
            tensor._run.require_current()
        if kind in (Kind.COLLECTIVE, Kind.RESHAPES_IN_PLACE):
            raise _refusal(operator, sharded[0]._run.cut)
        result = reductions.try_on_shards(func, args, kwargs)
        if result is None:
            return _run_on_wholes(func, operator, args, kwargs)
        mark([result])
        return result


def gather(tensor: FSDPTensor, method: str) -> torch.Tensor:
    """A plain copy of the whole, for the method of that name. Every rank calls it."""
    return types.View.of(tensor).within(tensor._run.gather(method))


def _view(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    source: FSDPTensor = args[0]
    run, view = source._run, types.View.of(source)
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(source.is_inference()):
        if func is aten.detach.default:
            return types.FSDPTensor.view_of(run, view)
        with torch._C._DisableTorchDispatch():  # the outline is no part of a traced program
            outline = torch.empty(run.cut.edges.numel, dtype=run.shard.dtype, device="meta")
            views = func(view.within(outline), *args[1:], **kwargs)
        return _map(lambda found: types.FSDPTensor.view_of(run, types.View.of(found)), views)


def _common_layout(
    operands: Sequence[object], operator: Operator, args: Args, kwargs: Kwargs
) -> tuple[Cut, torch.Size] | None:
    """The cut and the shape of an elementwise result, if the shards alone can give it."""
    if kwargs and kwargs.get("memory_format") not in _FLAT_FORMATS:
        return None
    cut, shape, has_plain = None, torch.Size(), False
    for operand in operands:
        if isinstance(operand, types.FSDPTensor):
            if not operand._is_whole_run:
                return None
            operand._run.require_current()
            other = operand._run.cut
            if cut is None:
                cut, shape = other, operand.shape
            elif operand.shape != shape or not (other is cut or other.lines_up_with(cut)):
                return None
            elif cut.groups is None:
                cut = other
        elif isinstance(operand, torch.Tensor):
            if operand.dim():
                return None
            has_plain = True
    if cut is None:
        return None
    if operator.kind is Kind.ELEMENTWISE and not shape:
        if operator.name in _FILLS and isinstance(args[-1], types.FSDPTensor):
            return None
        # Beside a scalar parameter, a plain scalar is data, and takes part in type promotion.
        targets = _targets(operator, args, kwargs)
        if has_plain and not (targets and all(isinstance(t, types.FSDPTensor) for t in targets)):
            return None
    return cut, shape


def _run_on_shards(
    func: OpOverload, operator: Operator, args: Args, kwargs: Kwargs, like: tuple[Cut, torch.Size]
) -> object:
    __tracebackhide__ = True
    targets = _targets(operator, args, kwargs)
    if not all(isinstance(target, types.FSDPTensor) for target in targets):
        return _run_on_wholes(func, operator, args, kwargs)
    result = func(*map(_shard, args), **{name: _shard(value) for name, value in kwargs.items()})
    origin = _note(func, like[0], _operands(operator, args, kwargs), targets)
    if not targets:
        return _map(lambda shard: _result(shard, like, origin), result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _run_batched(func: OpOverload, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """The `_foreach_` and `_fused_` operators, in one call if every position allows it."""
    __tracebackhide__ = True
    count = len(args[0])
    lists = [value for value in args if isinstance(value, list | tuple) and value]
    if any(len(values) != count for values in lists):
        raise RuntimeError(f"the lists that {operator.name}() takes must have one length")
    positions = list(zip(*lists, strict=True))
    layouts = [_common_layout(position, operator, args, kwargs) for position in positions]
    for position, layout in zip(positions, layouts, strict=True):
        is_sharded = [isinstance(value, types.FSDPTensor) for value in position]
        if any(is_sharded) and not (layout and is_sharded[0]):
            return _run_each_on_wholes(func, operator, args, kwargs)
    if any(isinstance(value, types.FSDPTensor) for value in (*args, *kwargs.values())):
        return _run_each_on_wholes(func, operator, args, kwargs)
    results = func(*(_map(_shard, value) for value in args), **kwargs)
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        # GradScaler must skip the step on all ranks when one of them holds an overflow.
        for groups in dict.fromkeys(layout[0].live_groups() for layout in layouts if layout):
            groups.all_reduce(args[1], dist.ReduceOp.MAX)
    if not _is_traced(_sharded_among(args, kwargs)[0]):
        for ledger in {layout[0].ledger for layout in layouts if layout}:
            ledger.note(_operands(operator, args, kwargs))  # those beside the lists
    written = [
        value
        for value in _written(operator, args, kwargs)
        if isinstance(value, list | tuple) and value
    ]
    for index, layout in enumerate(layouts):
        if layout:
            targets = _sharded_among([values[index] for values in written], {})
            origin = _note(func, layout[0], positions[index], targets)
            if not operator.written:
                results[index] = _result(results[index], layout, origin)
    return None if operator.written else results


def _run_each_on_wholes(func: OpOverload, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """Takes one position of a batched operator at a time, so that few tensors are whole at once."""
    __tracebackhide__ = True
    if _is_traced(_sharded_among(args, kwargs)[0]):
        raise NotImplementedError(_NOT_IN_A_GRAPH)
    results: list[torch.Tensor] = []
    for index in range(len(args[0])):
        one = [value[index : index + 1] if _has_positions(value) else value for value in args]
        results += _run_on_wholes(func, operator, one, kwargs) or []
    return None if operator.written else results


def _has_positions(value: object) -> bool:
    """A vector beside the lists holds one number for each position."""
    if isinstance(value, torch.Tensor):
        return value.numel() > 1
    return isinstance(value, list | tuple)


def _run_on_wholes(func: OpOverload, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    wholes: dict[Run, torch.Tensor] = {}  # operands that share a run share its whole
    stand_ins: dict[int, torch.Tensor] = {}

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, types.FSDPTensor):
            return tensor
        run = tensor._run
        if run not in wholes:
            wholes[run] = run.gather(operator.name)
        return stand_ins.setdefault(id(tensor), types.View.of(tensor).within(wholes[run]))

    whole_args = [_map(whole, value) for value in args]
    result = func(*whole_args, **{name: _map(whole, value) for name, value in kwargs.items()})
    targets = _targets(operator, args, kwargs)
    written = [target for target in targets if isinstance(target, types.FSDPTensor)]
    for target in written:
        if stand_ins[id(target)].shape != target.shape:
            raise _refusal(operator, target._run.cut)
    for run in dict.fromkeys(target._run for target in written):
        # The ranks' random numbers and plain operands may differ, and a mix would be neither's.
        cut, first = run.cut, wholes[run].to(run.cut.device)
        order.broadcast(cut.live_groups(), order.tensor_step(operator.name, cut.name), first)
        run.shard.copy_(cut.take(first))
        run.note_write(cut.ledger.origin(cut.name))
    if not targets:
        mark([result])
        return result
    mark_with_bases(targets)
    originals = {id(stand_ins[id(target)]): target for target in written}
    return _map(lambda tensor: originals.get(id(tensor), tensor), result)


def _written(operator: Operator, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that the operator writes to."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in operator.written]


def _targets(operator: Operator, args: Args, kwargs: Kwargs) -> list[Any]:
    return list(tensors_among(_written(operator, args, kwargs)))


def _operands(operator: Operator, args: Args, kwargs: Kwargs) -> list[object]:
    pairs = (*enumerate(args), *kwargs.items())
    return [value for key, value in pairs if key not in operator.flags]


def _note(func: OpOverload, cut: Cut, operands: Args, targets: Sequence[FSDPTensor]) -> int:
    """Enters what the ranks must agree on for one elementwise result, and returns its origin."""
    others, sources = [], []
    for operand in operands:
        if not isinstance(operand, types.FSDPTensor):
            others.append(operand)
        elif _is_traced(operand):
            return 0
        else:
            run = operand._run
            sources.append((run.cut.name, run.origin))
            if run.cut.ledger is not cut.ledger:
                cut.ledger.add(run.cut.ledger.take())
    origin = cut.ledger.origin(func._opname, sources)
    cut.ledger.note(others, origin)
    for target in targets:
        if not (target._run.is_blank and func in _ZEROING):
            target._run.note_write(origin)
    return origin


def _is_traced(tensor: FSDPTensor) -> bool:
    shard = tensor._run.shard
    return type(shard) is not torch.Tensor and is_fake(shard)


def _result(shard: torch.Tensor, like: tuple[Cut, torch.Size], origin: int) -> FSDPTensor:
    cut, shape = like
    return types.FSDPTensor.of(types.Run(shard, cut, origin=origin), shape)


def _sharded_among(args: Args, kwargs: Kwargs) -> list[FSDPTensor]:
    tensors = tensors_among((*args, *kwargs.values()))
    return [tensor for tensor in tensors if isinstance(tensor, types.FSDPTensor)]


def _shard(value: Any) -> Any:
    return value._run.shard if isinstance(value, types.FSDPTensor) else value


def _map(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Several times quicker than torch's `tree_map_only`, which each operator would pay for."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)([_map(change, item) for item in value])
    return value


def _refusal(operator: Operator, cut: Cut) -> RuntimeError:
    if operator.kind is Kind.COLLECTIVE:
        return RuntimeError(
            f"a collective cannot take {cut.name!r}, or a tensor that is sharded like it: it is "
            "one whole tensor, which FSDP keeps in step itself. Leave the call out, or send this "
            "rank's elements, fsdp_lite.local_shard(tensor)."
        )
    return RuntimeError(
        f"{operator.name}() would change the shape or the memory of a tensor that is sharded like "
        f"{cut.name!r}. Use the form that returns a new tensor, or work inside "
        "FSDP.summon_full_params(model) on every rank."
    )
