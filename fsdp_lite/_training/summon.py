"""Plain whole parameters outside forward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import unserializable_hook

from .._checksum import checksum
from . import order
from .copies import lend, note_summoned
from .flat import Flat
from .forward import in_forward
from .fsdp_tensor import attributes
from .guards import settled
from .order import Step

_NO_GRADIENT = -1  # in place of a checksum


@contextlib.contextmanager
def summoned(
    flats: Sequence[Flat], call: str, *, with_grads: bool, writeback: bool
) -> Iterator[None]:
    """Flats that are whole already, by an outer summons or a running forward, are left so."""
    flats = [] if in_forward() else [flat for flat in flats if flat.summoned is None]
    try:
        with torch.inference_mode(False):  # in which tensors would count no versions
            for flat in flats:
                flat.summoned = _gather(flat, call, with_grads)
        before = {flat: _checksums(flat, with_grads) for flat in flats if writeback}
        try:
            with contextlib.ExitStack() as stack:
                for flat in before:
                    stack.enter_context(_standing_in(flat, with_grads))
                yield
        except Exception:
            # The other ranks may not come, and that must not hide this error.
            with contextlib.suppress(RuntimeError):
                _write_back(before, call, with_grads)
            raise
        _write_back(before, call, with_grads)
        for flat in flats if with_grads else ():
            for index, whole in enumerate(flat.summoned or ()):
                if whole.grad is not None:
                    flat.watch_grad(index, whole.grad)
    finally:
        for flat in flats:
            for name, whole in zip(flat.names, flat.summoned or (), strict=False):
                flat.writes.copies.watch(name, whole)
                note_summoned(name, whole)
            flat.summoned = None


@contextlib.contextmanager
def _standing_in(flat: Flat, with_grads: bool) -> Iterator[None]:
    """Ties the summoned copies to the parameters in all but the values, which `_write_back` takes.

    The program may still hold a parameter itself. A plain one shows its copy's memory meanwhile,
    and a sharded one refuses to be used.
    """
    pairs = list(zip(flat.parameters, flat.summoned or (), strict=True))
    before = [(p.data, p.grad, p.requires_grad) for p in flat.parameters]
    for parameter, whole in pairs:
        if not flat.sharded:
            parameter.data = whole.data
        if not with_grads:
            whole.grad = parameter.grad
    shown = [] if flat.sharded else [parameter.data_ptr() for parameter in flat.parameters]
    flat.writes.are_summoned, flat.gradient_writes.are_summoned = True, with_grads
    try:
        yield
    finally:
        flat.writes.are_summoned = flat.gradient_writes.are_summoned = False
        for index, (parameter, whole) in enumerate(pairs):
            data, grad, trained = before[index]
            if not flat.sharded:
                if parameter.data_ptr() != shown[index]:  # the program has assigned its `.data`
                    whole.data = parameter.data
                parameter.data = data
            if not with_grads:
                if whole.grad is not grad:
                    parameter.grad = whole.grad
                whole.grad = None
            if whole.requires_grad != trained:
                parameter.requires_grad_(whole.requires_grad)
            vars(parameter).update(attributes(whole))


@torch.no_grad()
def _gather(flat: Flat, call: str, with_grads: bool) -> list[nn.Parameter]:
    buffer = flat.finish_gather(flat.start_gather(flat.chunk.dtype, call))
    wholes = []
    for parameter, place in zip(flat.parameters, flat.places, strict=True):
        # Each in its own storage, as savers of state dicts expect.
        whole = nn.Parameter(lend(place.within(buffer).clone()), parameter.requires_grad)
        vars(whole).update(attributes(parameter))
        if whole.requires_grad:
            whole.register_hook(_refuse_backward)
        wholes.append(whole)
    if with_grads and not flat.sharded:
        for whole, parameter in zip(wholes, flat.parameters, strict=True):
            whole.grad = None if parameter.grad is None else settled(parameter.grad)
    elif with_grads:
        chunk = torch.zeros_like(flat.chunk)
        for index, part in enumerate(flat.split(chunk)):
            if (grad := flat.grad_shard(index)) is not None:
                part.copy_(grad)
        buffer = flat.start_gather_of(chunk, call).wait().view(-1)
        for whole, parameter, place in zip(wholes, flat.parameters, flat.places, strict=True):
            if parameter.grad is not None:
                whole.grad = lend(place.within(buffer).clone())
    return wholes


def _summoned_tensors(flat: Flat, with_grads: bool) -> list[torch.Tensor | None]:
    """The whole parameters, and then their gradients."""
    wholes = flat.summoned or []
    return [*wholes, *(whole.grad for whole in wholes if with_grads)]


def _checksums(flat: Flat, with_grads: bool) -> torch.Tensor:
    """They show a write through `.data` too, which leaves no other sign."""
    absent = flat.chunk.new_full((), _NO_GRADIENT, dtype=torch.int64)
    tensors = _summoned_tensors(flat, with_grads)
    return torch.stack([absent if t is None else checksum(t).to(absent) for t in tensors])


@torch.no_grad()
def _write_back(before: dict[Flat, torch.Tensor], call: str, with_grads: bool) -> None:
    for flat, checksums in before.items():
        written = _agree_on_writes(flat, checksums, call, with_grads)
        count = len(flat.parameters)
        for position, whole in written.items():
            index = position % count
            if position >= count and not flat.sharded:
                flat.parameters[index].grad = whole
            elif position >= count:
                flat.parameters[index].grad = None
                if whole is not None:
                    flat.set_grad(index, flat.cut(whole, index).clone())
            elif whole is not None:
                flat.shard(index).copy_(flat.cut(whole, index))
                # Only a write that autograd saw may fail the backward of an earlier forward.
                if whole._version:
                    torch.autograd.graph.increment_version(flat.parameters[index])


def _agree_on_writes(
    flat: Flat, before: torch.Tensor, call: str, with_grads: bool
) -> dict[int, torch.Tensor | None]:
    """Each summoned tensor that some rank has changed, as the first such rank has it."""
    groups, tensors = flat.groups, _summoned_tensors(flat, with_grads)
    step = Step(f"leave {flat.serial}", f"comes to the end of {call}", call, routine=False)
    now = _checksums(flat, with_grads)
    nobody = 2 * groups.size
    # Twice the rank's index, plus one if it has dropped the gradient.
    claims = torch.where(now != before, 2 * groups.index + (now == _NO_GRADIENT), nobody)
    lowest = torch.stack([claims, now, -now])
    order.all_reduce(groups.both, step, lowest, dist.ReduceOp.MIN)
    written: dict[int, torch.Tensor | None] = {}
    for position, (claim, low, minus_high) in enumerate(lowest.t().tolist()):
        writer, has_dropped = divmod(claim, 2)
        if claim == nobody:
            continue
        whole = None if has_dropped else tensors[position]
        if not has_dropped and low != -minus_high:
            if whole is None:
                whole = flat.chunk.new_empty(flat.places[position % len(flat.places)].shape)
            sent = whole.detach().to(flat.chunk).contiguous()
            order.broadcast(groups, step, sent, writer)
            whole.data = sent
        written[position] = whole
    return written


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse_backward(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "cannot train with the parameters of summon_full_params(): their gradients would not be "
        "reduced. Run forward and backward outside it."
    )
