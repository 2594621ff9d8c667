"""Each of NCCL's collectives, as blocking calls of gloo's.

A function here takes a call whose tensors are CPU aliases, and returns a function that does the
work. The call has passed the rules for which NCCL raises. Where NCCL ignores a tensor's strides, so
does this, and the data is as wrong as it would be there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._check.operators import Arguments
from .. import native

Job = Callable[[], object]
_Op: Any = dist.ReduceOp


def _row(tensor: Tensor) -> Tensor:
    """What NCCL is given: an address and a number of elements. Autograd sees no write to it."""
    row = tensor.data.as_strided([tensor.numel()], [1])
    return torch.view_as_real(row).view(-1) if row.is_complex() else row


def as_bytes(tensor: Tensor) -> Tensor:
    return _row(tensor).view(torch.uint8)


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
            wide, op = as_bytes(row), _Op.MAX if op == _Op.SUM else op
        if self.op == _Op.PREMUL_SUM:
            wide.mul_(self.factor)
        elif self.op == _Op.AVG and floating:
            wide.div_(gloo.size())
        gloo.allreduce(wide, op).wait()
        if self.op == _Op.AVG and not floating:
            wide.div_(gloo.size(), rounding_mode="trunc")
        if wide.data_ptr() != row.data_ptr():
            row.copy_(wide)


def _reduction(call: Arguments) -> _Reduction:
    op = getattr(_Op, call.reduce_op)
    if op != _Op.PREMUL_SUM:
        return _Reduction(op)
    factor = native.premul_factor(call.get("reduce_op"))
    return _Reduction(op, native.host_alias(factor) if isinstance(factor, Tensor) else factor)


def _in_turn(jobs: Sequence[Job]) -> Job:
    def run() -> None:
        for job in jobs:
            job()

    return run


def _exchange(gloo: Any, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> Job:
    """Sends the values of `inputs[i]` to rank i, and fills `outputs[i]` from it, unless None."""
    targets = [None if tensor is None else tensor.data for tensor in outputs]

    def run() -> None:
        nothing = torch.empty(0, dtype=torch.uint8)
        sent = [nothing if tensor is None else as_bytes(tensor.contiguous()) for tensor in inputs]
        sizes = [0 if tensor is None else tensor.nbytes for tensor in targets]
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        gloo.alltoall_base(received, torch.cat(sent), sizes, [len(row) for row in sent]).wait()
        for target, row in zip(targets, received.split(sizes), strict=True):
            if target is not None and target.numel():
                target.copy_(row.view(target.dtype).view(target.shape))

    return run


def _all_reduce(gloo: Any, call: Arguments) -> Job:
    reduction, rows = _reduction(call), [_row(tensor) for tensor in call.first]
    return _in_turn([lambda row=row: reduction.apply(gloo, row) for row in rows])


def _reduce(gloo: Any, call: Arguments) -> Job:
    reduction, row, at_root = _reduction(call), _row(call.first[0]), call.root == gloo.rank()
    return lambda: reduction.apply(gloo, row if at_root else row.clone())


def _broadcast(gloo: Any, call: Arguments) -> Job:
    row, root = as_bytes(call.first[0]), call.root
    return lambda: gloo.broadcast(row, root).wait()


def _all_gather(gloo: Any, call: Arguments) -> Job:
    return _exchange(gloo, call.first, call.second * gloo.size())


def _all_gather_into_tensor(gloo: Any, call: Arguments) -> Job:
    def gather(whole: Tensor, part: Tensor) -> Job:
        return lambda: gloo._allgather_base(whole, part).wait() if len(part) else None

    return _in_turn([*map(gather, map(as_bytes, call.first), map(as_bytes, call.second))])


def _reduce_and_keep(
    gloo: Any, reduction: _Reduction, output: Tensor, inputs: Sequence[Tensor], start: int
) -> Job:
    row = _row(output)

    def run() -> None:
        whole = torch.cat([tensor.reshape(-1) for tensor in inputs])
        reduction.apply(gloo, whole)
        row.copy_(whole[start : start + len(row)])

    return run


def _reduce_scatter(gloo: Any, call: Arguments) -> Job:
    start = sum(tensor.numel() for tensor in call.second[: gloo.rank()])
    return _reduce_and_keep(gloo, _reduction(call), call.first[0], call.second, start)


def _reduce_scatter_tensor(gloo: Any, call: Arguments) -> Job:
    reduction = _reduction(call)
    return _in_turn(
        [
            _reduce_and_keep(gloo, reduction, part, [_row(whole)], gloo.rank() * part.numel())
            for part, whole in zip(call.first, call.second, strict=True)
        ]
    )


def _with_root(
    gloo: Any, root: int | None, own: Tensor, parts: Sequence[Tensor]
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """For each peer, the root's part and this rank's tensor. The root copies its own by value."""
    at_root: list[Tensor | None] = [None] * gloo.size()
    here = at_root.copy()
    if root == gloo.rank():
        at_root = [part if peer == root else _row(part) for peer, part in enumerate(parts)]
    here[root or 0] = own if root == gloo.rank() else _row(own)
    return at_root, here


def _gather(gloo: Any, call: Arguments) -> Job:
    return _exchange(gloo, *_with_root(gloo, call.root, call.second[0], call.first))


def _gather_into_tensor(gloo: Any, call: Arguments) -> Job:
    own, parts = _row(call.second[0]), []
    if call.root == gloo.rank():
        parts = list(_row(call.first[0]).view(gloo.size(), len(own)))
    return _exchange(gloo, *_with_root(gloo, call.root, own, parts))


def _scatter(gloo: Any, call: Arguments) -> Job:
    inputs, outputs = _with_root(gloo, call.root, call.first[0], call.second)
    return _exchange(gloo, outputs, inputs)


def _all_to_all(gloo: Any, call: Arguments) -> Job:
    return _exchange(gloo, [*map(_row, call.first)], [*map(_row, call.second)])


def _all_to_all_single(gloo: Any, call: Arguments) -> Job:
    sent, received = call.exchanged()
    return _exchange(gloo, _row(call.first[0]).split(received), _row(call.second[0]).split(sent))


def _barrier(gloo: Any, call: Arguments) -> Job:
    return lambda: gloo.allreduce(torch.zeros(1)).wait()


# By the name of an operator in `_check/operators.py`.
JOBS: dict[str, Callable[[Any, Arguments], Job]] = {
    "all_reduce": _all_reduce,
    "all_reduce_coalesced": _all_reduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather_into_tensor,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_tensor,
    "gather": _gather,
    "gather_into_tensor": _gather_into_tensor,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "all_to_all_single": _all_to_all_single,
    "barrier": _barrier,
}
