"""Each of NCCL's operations, as blocking calls of gloo's.

A function here takes the arguments of its c10d operator by name, with CPU aliases for its
tensors. It raises what NCCL's process
group would raise at the call, and returns a function that does the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import native

Job = Callable[[], object]
_Op: Any = dist.ReduceOp
_MISSING_DTYPES = {torch.int16: "Short"}


def raw(tensor: Tensor) -> Tensor:
    """A tensor's memory as one row, as NCCL is given it. Autograd sees no write to it."""
    if tensor.layout != torch.strided:
        raise ValueError("Tensors must be CUDA and dense")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=each) for each in formats):
        raise ValueError("Tensors must be contiguous")
    return _dense(tensor)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.dtype in _MISSING_DTYPES:
        raise TypeError(
            "Input tensor data type is not supported for NCCL process group: "
            + _MISSING_DTYPES[tensor.dtype]
        )
    return tensor.data.as_strided([tensor.numel()], [1])


def message(tensor: Tensor) -> Tensor:
    """The bytes of a send or a receive, whose dimensions may lie in any order."""
    if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    return _bytes(_dense(tensor))


def _bytes(row: Tensor) -> Tensor:
    return row.view(torch.uint8)


@dataclass(frozen=True)
class _Reduction:
    op: Any
    factor: Any = None

    def apply(self, gloo: Any, row: Tensor) -> None:
        """All-reduces `row` in place."""
        op = _Op.SUM if self.op in (_Op.AVG, _Op.PREMUL_SUM) else self.op
        floating = row.is_floating_point()
        wide = row.float() if floating and row.element_size() == 1 else row
        if row.dtype == torch.bool:
            wide, op = _bytes(row), _Op.MAX if op == _Op.SUM else op
        if self.op == _Op.PREMUL_SUM:
            wide.mul_(self.factor)
        elif self.op == _Op.AVG and floating:
            wide.div_(gloo.size())
        gloo.allreduce(wide, op).wait()
        if self.op == _Op.AVG and not floating:
            wide.div_(gloo.size(), rounding_mode="trunc")
        if wide.data_ptr() != row.data_ptr():
            row.copy_(wide)


def _reduction(reduce_op: Any, tensor: Tensor) -> _Reduction:
    op = _Op.RedOpType(reduce_op.op())
    if op in (_Op.BAND, _Op.BOR, _Op.BXOR):
        raise ValueError(f"Cannot use ReduceOp.{op.name} with NCCL")
    if op == _Op.AVG and tensor.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op != _Op.PREMUL_SUM:
        return _Reduction(op)
    if not tensor.is_floating_point():
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    factor = native.premul_factor(reduce_op)
    return _Reduction(op, native.host_alias(factor) if isinstance(factor, Tensor) else factor)


def _in_turn(jobs: Sequence[Job]) -> Job:
    def run() -> None:
        for job in jobs:
            job()

    return run


def _exchange(gloo: Any, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> Job:
    """Sends `inputs[i]` to rank i, and fills `outputs[i]` from it. None stands for nothing."""
    targets = [None if tensor is None else tensor.data for tensor in outputs]

    def run() -> None:
        nothing = torch.empty(0, dtype=torch.uint8)
        sent = [
            nothing if tensor is None else _bytes(_dense(tensor.contiguous())) for tensor in inputs
        ]
        sizes = [0 if tensor is None else tensor.nbytes for tensor in targets]
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        gloo.alltoall_base(received, torch.cat(sent), sizes, [len(row) for row in sent]).wait()
        for target, row in zip(targets, received.split(sizes), strict=True):
            if target is not None and target.numel():
                target.copy_(row.view(target.dtype).view(target.shape))

    return run


def _one_for_each_rank(gloo: Any, tensors: Sequence[Tensor], what: str) -> None:
    if len(tensors) != gloo.size():
        raise ValueError(
            f"Incorrect {what} list size {len(tensors)}. "
            f"The list's size should be {gloo.size()}, same as size of the process group."
        )


def _parts_and_whole(gloo: Any, part: Tensor, whole: Tensor, kinds: tuple[str, str]) -> None:
    if part.dtype != whole.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if part.numel() * gloo.size() != whole.numel():
        raise ValueError(
            f"{kinds[1]} tensor size must be equal to world_size times {kinds[0]} tensor size"
        )


def all_reduce(gloo: Any, tensors: list[Tensor], reduce_op: Any, **_: Any) -> Job:
    if tensors[0].is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors.")
    reduction, rows = _reduction(reduce_op, tensors[0]), [raw(tensor) for tensor in tensors]
    return _in_turn([lambda row=row: reduction.apply(gloo, row) for row in rows])


def reduce(gloo: Any, tensors: list[Tensor], reduce_op: Any, root_rank: int, **_: Any) -> Job:
    reduction, row = _reduction(reduce_op, tensors[0]), raw(tensors[0])
    return lambda: reduction.apply(gloo, row if gloo.rank() == root_rank else row.clone())


def broadcast(gloo: Any, tensors: list[Tensor], root_rank: int, **_: Any) -> Job:
    row = _bytes(raw(tensors[0]))
    return lambda: gloo.broadcast(row, root_rank).wait()


def all_gather(
    gloo: Any, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], **_: Any
) -> Job:
    raw(input_tensors[0])
    _one_for_each_rank(gloo, output_tensors[0], "output")
    return _exchange(gloo, output_tensors[0], input_tensors * gloo.size())


def all_gather_single(gloo: Any, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> Job:
    _parts_and_whole(gloo, input_tensor, output_tensor, ("input", "output"))
    whole, part = _bytes(raw(output_tensor)), _bytes(raw(input_tensor))
    return lambda: gloo._allgather_base(whole, part).wait() if len(part) else None


def all_gather_coalesced(gloo: Any, outputs: list[Tensor], inputs: list[Tensor], **_: Any) -> Job:
    return _in_turn([all_gather_single(gloo, *pair) for pair in zip(outputs, inputs, strict=True)])


def _reduce_and_keep(
    gloo: Any, output: Tensor, inputs: Sequence[Tensor], start: int, reduce_op: Any
) -> Job:
    reduction, row = _reduction(reduce_op, output), raw(output)

    def run() -> None:
        whole = torch.cat([tensor.reshape(-1) for tensor in inputs])
        reduction.apply(gloo, whole)
        row.copy_(whole[start : start + len(row)])

    return run


def reduce_scatter(
    gloo: Any,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    reduce_op: Any,
    **_: Any,
) -> Job:
    (output,), (inputs,) = output_tensors, input_tensors
    _one_for_each_rank(gloo, inputs, "input")
    if inputs[gloo.rank()].numel() != output.numel():
        raise ValueError("Tensor input and output of reduce_scatter must have the same size")
    start = sum(tensor.numel() for tensor in inputs[: gloo.rank()])
    return _reduce_and_keep(gloo, output, inputs, start, reduce_op)


def reduce_scatter_single(
    gloo: Any, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any, **_: Any
) -> Job:
    _parts_and_whole(gloo, output_tensor, input_tensor, ("output", "input"))
    start = gloo.rank() * output_tensor.numel()
    return _reduce_and_keep(gloo, output_tensor, [raw(input_tensor)], start, reduce_op)


def reduce_scatter_coalesced(
    gloo: Any, outputs: list[Tensor], inputs: list[Tensor], reduce_op: Any, **_: Any
) -> Job:
    pairs = zip(outputs, inputs, strict=True)
    return _in_turn([reduce_scatter_single(gloo, *pair, reduce_op) for pair in pairs])


def _only_at(gloo: Any, rank: int, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if each == rank else None for each in range(gloo.size())]


def _at_root(gloo: Any, root: int, lists: list[list[Tensor]], like: Tensor, what: str) -> Any:
    if gloo.rank() != root:
        return [None] * gloo.size()
    _one_for_each_rank(gloo, lists[0], what)
    for index, tensor in enumerate(lists[0]):
        if tensor.shape != like.shape:
            raise ValueError(
                f"invalid tensor size at index {index} "
                f"(expected {tuple(like.shape)}, got {tuple(tensor.shape)})"
            )
    return lists[0]


def gather(
    gloo: Any,
    output_tensors: list[list[Tensor]],
    input_tensors: list[Tensor],
    root_rank: int,
    **_: Any,
) -> Job:
    outputs = _at_root(gloo, root_rank, output_tensors, input_tensors[0], "output")
    return _exchange(gloo, outputs, _only_at(gloo, root_rank, input_tensors[0]))


def gather_single(
    gloo: Any, output_tensor: Tensor, input_tensor: Tensor, root_rank: int, **_: Any
) -> Job:
    part, parts = raw(input_tensor), []
    if gloo.rank() == root_rank:
        _parts_and_whole(gloo, input_tensor, output_tensor, ("input", "output"))
        parts = list(raw(output_tensor).view(gloo.size(), len(part)))
    return gather(gloo, [parts], [part], root_rank)


def scatter(
    gloo: Any,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    root_rank: int,
    **_: Any,
) -> Job:
    inputs = _at_root(gloo, root_rank, input_tensors, output_tensors[0], "input")
    return _exchange(gloo, _only_at(gloo, root_rank, output_tensors[0]), inputs)


def all_to_all(
    gloo: Any, output_tensors: list[Tensor], input_tensors: list[Tensor], **_: Any
) -> Job:
    _one_for_each_rank(gloo, output_tensors, "output")
    _one_for_each_rank(gloo, input_tensors, "input")
    return _exchange(gloo, [*map(raw, output_tensors)], [*map(raw, input_tensors)])


def all_to_all_single(
    gloo: Any,
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    **_: Any,
) -> Job:
    def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
        if not sizes and len(tensor) % gloo.size():
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        if sizes and (len(sizes) != gloo.size() or sum(sizes) != len(tensor)):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        width = tensor.shape[1:].numel()
        rows = sizes or [len(tensor) // gloo.size()] * gloo.size()
        return list(raw(tensor).split([count * width for count in rows]))

    return _exchange(gloo, split(output, output_split_sizes), split(input, input_split_sizes))


def barrier(gloo: Any, **_: Any) -> Job:
    return lambda: gloo.allreduce(torch.zeros(1)).wait()


def refusing(name: str) -> Callable[..., Job]:
    def refuse(gloo: Any, **_: Any) -> Job:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {name}")

    return refuse
