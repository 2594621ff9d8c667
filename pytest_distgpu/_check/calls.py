"""Turns the arguments and the stack of a new kind of call into a `Call`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from .._core import torch_private
from . import c10d_private, call_sites, groups, layouts, signatures
from .call_sites import Site
from .groups import Group
from .log_format import NEW_GROUP, ON_GPU, Call
from .signatures import Operator

_BITWISE = ("BAND", "BOR", "BXOR")


class How(NamedTuple):
    """The way by which a call came to the dispatcher."""

    from_python: bool = False  # by a method of ProcessGroup, which returns the handle
    batched: bool = False


def describe(
    operator: Operator, info: Group, arguments: Sequence[Any], site: Site, how: How, strict: bool
) -> Call:
    named = operator.named(arguments)
    on_cpu = operator.any_tensor(arguments).is_cpu
    on_gpu = info.gpu_apart and not on_cpu
    stands_in = strict and info.may_stand_in
    limits = [torch_private.group_timeout(info.group) or 0, named.get("timeout", 0) / 1000]
    sends, receives = operator.exchanged(arguments, len(info.members))
    depth = c10d_private.api_depth(site.inside)
    by_torch = any(
        c10d_private.module_of(frame).startswith("torch.") for frame in site.inside[depth:][:1]
    )
    waited_for = any(f.f_code.co_name in signatures.BLOCKING for f in site.inside[:depth])
    blocking = (waited_for or not named.get("async_op", True)) and not how.batched

    op, reduce_op = operator.name, signatures.reduce_op(named)
    first, second = operator.operands(arguments)
    sparse = any(tensor.is_sparse for tensor in first)
    orders: tuple[str, ...] = ()
    garbled = refused = ""
    if on_gpu and not sparse:
        orders = layouts.orders_on_gpu(op, first)
    elif on_cpu and "gloo" in info.backends and not sparse:
        member = info.members.index(groups.place[0]), len(info.members)
        orders = layouts.orders(op, first, second, *member)
        garbled = layouts.garbled(op, first, second, *member)
    if stands_in:  # NCCL itself raises, and a test may expect that
        refused = _refused(op, reduce_op, sparse, signatures.peer(named, info.members))
        # torch's libraries take other paths on GPUs.
        refused = refused or ("" if by_torch else layouts.refused_by_nccl(op, first, second))
    return Call(
        group=info.name + ON_GPU * on_gpu,
        members=info.members,
        op=op,
        dtype=signatures.dtype_name(signatures.tensors(arguments, operator.data)),
        shapes=signatures.shapes(signatures.tensors(arguments, operator.agreed)),
        reduce_op=reduce_op,
        root=signatures.root(named, info.members),
        peer=signatures.peer(named, info.members),
        tag=named.get("tag", 0),
        sends=sends,
        receives=receives,
        orders=orders,
        garbled=garbled,
        refused=refused,
        blocking=blocking,
        batched=how.batched,
        watched=how.from_python and not blocking and not by_torch,
        by_torch=by_torch,
        background=site.background,
        nccl=(on_gpu and "nccl" in info.backends) or (stands_in and op != "monitored_barrier"),
        eager=c10d_private.is_eager(info.group),
        on_both=op == "barrier" and info.gpu_apart and not on_gpu and "gloo" in info.backends,
        timeout=min((limit for limit in limits if limit > 0), default=None),
        label=c10d_private.label(info.group),
        **_whereabouts(site, op),
    )


def describe_new_group(world: Group, name: str, ranks: Sequence[int], caller: FrameType) -> Call:
    backend, timeout = c10d_private.new_group_options(caller)
    return Call(
        group=f"{world.name}:{name}",
        members=world.members,
        op=NEW_GROUP,
        listed=() if "fake" in backend else tuple(map(int, ranks)),
        timeout=timeout.total_seconds() if timeout else None,
        **_whereabouts(call_sites.locate(caller), NEW_GROUP),
    )


def _whereabouts(site: Site, op: str) -> dict[str, Any]:
    file, line = site.place
    via = call_sites.entry_point(site.inside, op)
    callers = tuple(reversed(site.places[1:]))
    return {"file": file, "line": line, "callers": callers, "via": via, "handling": site.handling}


def _refused(op: str, reduce_op: str, sparse: bool, peer: int | None) -> str:
    if op == "recv" and peer is None:
        return "no source"
    if op == "all_gather_coalesced":
        return "any arguments"
    if reduce_op in _BITWISE:
        return f"the reduce op {reduce_op}"
    return "a sparse tensor" if sparse else ""
