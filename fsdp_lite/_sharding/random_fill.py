"""Fill a sharded tensor with random numbers."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from .layout import Layout
from .move import copy_from_leader, take_local
from .placements import Replicate

Draw = Callable[[Tensor, torch.Generator | None], object]

_consistent = contextvars.ContextVar("consistent_init", default=False)


@contextlib.contextmanager
def consistent_init() -> Iterator[None]:
    """Inside, a random fill of a ShardedTensor equals that of one process, at any world size.

    The seed is rank 0's. Each rank draws the whole tensor and keeps its own part, so it holds
    one whole tensor for the length of each fill.
    """
    token = _consistent.set(True)
    try:
        yield
    finally:
        _consistent.reset(token)


def fill_random(
    local: Tensor, layout: Layout, draw: Draw, generator: torch.Generator | None
) -> None:
    consistent = _consistent.get()
    if consistent or not local.numel():
        # Bad arguments must raise on every rank before any collective, and torch skips some
        # checks on an empty tensor.
        draw(local.new_empty(1), torch.Generator(local.device))
    if not consistent:
        draw(local, _generator_of_shard(local, layout, generator))
        copy_from_leader(local, layout, layout.mesh_dims(Replicate))
        return
    own = generator or _default_generator(local.device)
    if own.device.type != local.device.type:
        raise ValueError(f"a generator on {own.device} cannot fill a tensor on {local.device}")
    state = own.get_state().to(local.device)
    dist.broadcast(state, 0)
    state = state.cpu()
    # A rank that was seeded differently keeps its own stream for whatever else it draws.
    in_step = torch.equal(state, own.get_state())
    whole = local.new_empty(layout.shape)
    draw(whole, own if in_step else torch.Generator(local.device).set_state(state))
    local.copy_(take_local(whole, layout))


def _generator_of_shard(
    local: Tensor, layout: Layout, generator: torch.Generator | None
) -> torch.Generator | None:
    """Gives each shard a stream of its own, or ranks with one seed would draw equal shards."""
    if layout.parts == 1:
        return generator
    seed = local.new_empty((), dtype=torch.int64).random_(2**62, generator=generator)
    return torch.Generator(local.device).manual_seed(int(seed) + dist.get_rank())


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = getattr(torch, device.type).default_generators[device.index]
    return generator
