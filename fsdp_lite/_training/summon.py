"""Whole parameters outside forward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from .flat import Flat
from .forward import in_forward
from .guards import plain, require_reduced, unguarded
from .shard_tensor import attributes


@contextlib.contextmanager
def summoned(
    flats: Sequence[Flat], call: str, *, with_grads: bool, writeback: bool
) -> Iterator[None]:
    """Flats that are whole already, by an outer summons or a running forward, are left so."""
    flats = [] if in_forward() else [flat for flat in flats if flat.summoned is None]
    try:
        for flat in flats:
            with unguarded():
                flat.summoned = _gather(flat, call, with_grads)
        try:
            yield
        finally:
            for flat in flats if writeback else ():
                with unguarded():
                    _write_back(flat, with_grads)
    finally:
        for flat in flats:
            flat.summoned = None


def _gather(flat: Flat, call: str, with_grads: bool) -> list[nn.Parameter]:
    buffer = flat.finish_gather(flat.start_gather(flat.chunk.dtype, call))
    wholes = []
    for shard, place in zip(flat.parameters, flat.places, strict=True):
        # Each in its own storage, as savers of state dicts expect.
        whole = nn.Parameter(place.within(buffer).clone(), shard.requires_grad)
        vars(whole).update(attributes(shard))
        if whole.requires_grad:
            whole.register_hook(_refuse_backward)
        wholes.append(whole)
    if with_grads:
        chunk = torch.zeros_like(flat.chunk)
        for shard, part in zip(flat.parameters, flat.split(chunk), strict=True):
            if shard.grad is not None:
                require_reduced(shard.grad)
                part.copy_(plain(shard.grad))
        buffer = flat.start_gather_of(chunk, call).wait().view(-1)
        for whole, shard, place in zip(wholes, flat.parameters, flat.places, strict=True):
            if shard.grad is not None:
                whole.grad = place.within(buffer).clone()
    return wholes


@torch.no_grad()
def _write_back(flat: Flat, with_grads: bool) -> None:
    for index, whole in enumerate(flat.summoned or ()):
        shard = flat.parameters[index]
        # Only a write that autograd saw may fail the backward of an earlier forward.
        (shard if whole._version else shard.data).copy_(flat.cut(whole, index))
        if not with_grads:
            continue
        if whole.grad is None:
            shard.grad = None
        elif shard.grad is None:
            flat.set_grad(index, flat.cut(whole.grad, index).clone())
        else:
            plain(shard.grad).copy_(flat.cut(whole.grad, index))


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse_backward(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "cannot train with the parameters of summon_full_params(): their gradients would not be "
        "reduced. Run forward and backward outside it."
    )
