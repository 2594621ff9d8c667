"""Run a listing on this rank."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._sharding.layout import Box
from .._sharding.move import copy_from_leader, start_step
from .._sharding.placements import Replicate
from ._graph import instances, substitute
from ._listing import Listing, Move, Op, Value
from ._notation import Shards
from ._schedule import Wait, schedule
from ._strided import local_box


class Locals(dict[Value, Tensor]):
    """This rank's tensors during one run."""

    under_way: Callable[[], Tensor]  # finishes the move that was started last


@dataclass(frozen=True)
class Instruction:
    run: Callable[[Locals], None]
    last_uses: list[Value]


def prepare(listing: Listing, rank: int, device: torch.device) -> list[Instruction]:
    """Do once what does not depend on the inputs' values."""
    needed = set(instances(Value, (listing.result, listing.grads)))
    instructions = []
    for step in reversed([*schedule(listing.steps)]):
        touched: set[Value]
        if isinstance(step, Wait):
            run, touched = _finisher(step.move, rank), set(step.move.outputs)
        elif isinstance(step, Move):
            run, touched = _starter(step, rank), set(step.inputs)
        else:
            run = _caller(step, rank, device)
            touched = {value for value in (*step.inputs, *step.outputs) if value}
        instructions.append(Instruction(run, list(touched - needed)))
        needed |= touched
    return instructions[::-1]


def execute(instructions: Sequence[Instruction], tensors: Locals) -> None:
    for instruction in instructions:
        instruction.run(tensors)
        for value in instruction.last_uses:
            del tensors[value]


def _starter(move: Move, rank: int) -> Callable[[Locals], None]:
    (source,), before = move.inputs, move.step.source.box(rank)

    def run(tensors: Locals) -> None:
        # A step may see the tensor in a shape that has the factors of a strided dim.
        local = tensors[source].reshape(before.sizes) if before else tensors[source]
        tensors.under_way = start_step(move.step, local)

    return run


def _finisher(move: Move, rank: int) -> Callable[[Locals], None]:
    (target,) = move.outputs
    after = local_box(target.layout, rank)

    def run(tensors: Locals) -> None:
        # Some kernels take it on trust that what another kernel made is contiguous.
        local = tensors.under_way().contiguous()
        del tensors.under_way
        tensors[target] = local.view(after.sizes) if after else local

    return run


def _caller(op: Op, rank: int, device: torch.device) -> Callable[[Locals], None]:
    made = [(index, value) for index, value in enumerate(op.outputs) if value]
    nothing = Box((0,), (0,))
    shards = Shards(
        tuple(local_box(value.layout, rank) or nothing for value in op.inputs),
        tuple((value and local_box(value.layout, rank)) or nothing for value in op.outputs),
    )
    mesh = (made[0][1] if made else op.inputs[0]).layout.mesh
    # Kernels are least reliable on empty tensors, and an error on one rank strands the others.
    has_work = any(box.numel for box in shards.outputs) if made else rank in mesh.ranks
    function = operator.attrgetter(op.target)(torch.ops)
    if op.local:
        function = functools.partial(op.local, shards)
    # The trace ran on the CPU, so its constructors name that.
    kwargs = {**op.kwargs, "device": device} if "device" in op.kwargs else op.kwargs
    tensor_kwargs = any(instances(Value, kwargs))
    holes = [index for index, arg in enumerate(op.args) if any(instances(Value, arg))]

    def run(tensors: Locals) -> None:
        if has_work:
            args, look_up = list(op.args), tensors.__getitem__
            for index in holes:
                args[index] = substitute(Value, look_up, args[index])
            results = function(
                *args, **(substitute(Value, look_up, kwargs) if tensor_kwargs else kwargs)
            )
            if isinstance(results, Tensor):
                results = (results,)
        for index, value in made:
            if has_work:
                local = results[index]
                if op.has_rule and local.shape != shards.outputs[index].sizes:
                    raise _wrong_shape(op, local, shards.outputs[index])
            else:
                local = torch.empty(shards.outputs[index].sizes, dtype=value.dtype, device=device)
            if op.is_random:
                local = local.contiguous()
                copy_from_leader(local, value.layout, value.layout.mesh_dims(Replicate))
            tensors[value] = local

    return run


def _wrong_shape(op: Op, local: Tensor, box: Box) -> RuntimeError:
    return RuntimeError(
        f"{op.target} gave a local tensor of shape {tuple(local.shape)} where its rule promises "
        f"{box.sizes}: mark the dim with _ in the equation, or give the Rule a local function"
    )
