"""Turns the arguments and the stack of a new kind of call into a `Call`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from .._core import torch_private
from . import c10d_private, call_sites, layouts, nccl_rules, operators, terms
from .call_sites import Site
from .groups import Group
from .log_format import NEW_GROUP, ON_GPU, Call, CallFault
from .operators import Arguments, global_rank

_GLOO_IGNORES_STRIDES = (
    "gloo ignores the strides: the result is wrong, and memory beside the tensor's elements\n"
    "may be overwritten. Pass `tensor.contiguous()`, and copy it back."
)


class Circumstances(NamedTuple):
    """What is known of a call besides its arguments and its stack."""

    from_python: bool = False  # by a method of ProcessGroup, which returns the handle
    batched: bool = False
    gpu: int | None = None
    stream: int | None = None  # the id of that GPU's current stream


def describe(arguments: Arguments, info: Group, site: Site, how: Circumstances) -> Call:
    op = arguments.operator.name
    on_gpu = info.gpu_apart and not arguments.any_tensor.is_cpu
    stands_in = info.stands_in and not on_gpu and op != "monitored_barrier"
    nccl = stands_in or (on_gpu and "nccl" in info.backends)
    limits = [torch_private.group_timeout(info.group) or 0, arguments.get("timeout", 0) / 1000]
    sends, receives = arguments.exchanged()
    depth = c10d_private.api_depth(site.inside)
    maker = next(map(c10d_private.module_of, site.inside[depth:]), site.module)
    by_torch = len(site.inside) > depth and maker.startswith("torch.")
    waited_for = any(f.f_code.co_name in operators.BLOCKING for f in site.inside[:depth])
    blocking = (waited_for or not arguments.get("async_op", True)) and not how.batched
    watched = how.from_python and not blocking and not by_torch
    # On the CPU, torch's libraries take other paths than they would on GPUs.
    layouts_count = nccl and not (stands_in and by_torch)

    fault = None
    if nccl and not terms.current.opted_out:
        fault = _fault_on_nccl(arguments, how.batched, layouts_count, stands_in)
    orders: tuple[str, ...] = ()
    if not any(tensor.is_sparse for tensor in (*arguments.first, *arguments.second)):
        given = op, arguments.first, arguments.second, info.group.rank(), len(info.members)
        if arguments.any_tensor.is_cpu and "gloo" in info.backends:
            orders += layouts.orders_on_gloo(*given)
            if not fault and (garbled := layouts.garbled_by_gloo(*given)):
                fault = CallFault("garbled", garbled, _GLOO_IGNORES_STRIDES)
        if layouts_count:
            orders += layouts.orders_on_nccl(*given)
    return Call(
        group=info.name + ON_GPU * on_gpu,
        members=info.members,
        op=op,
        dtype=_dtypes(arguments),
        shapes=operators.shapes(arguments.tensors(arguments.operator.agreed)),
        reduce_op=arguments.reduce_op,
        root=global_rank(arguments.root, info.members),
        peer=global_rank(arguments.peer, info.members),
        tag=arguments.get("tag", 0),
        sends=sends,
        receives=receives,
        orders=orders,
        fault=fault,
        blocking=blocking,
        batched=how.batched,
        watched=watched,
        inside=call_sites.library_lines(site.inside[depth:]) if watched else (),
        maker=maker if watched else "",
        background=site.background,
        nccl=nccl,
        eager=c10d_private.is_eager(info.group),
        connected=info.is_inherited,
        on_both=op == "barrier" and not on_gpu and info.gpu_apart and info.is_meant_for_nccl,
        stream=how.stream,
        torch_name=str(info.group.group_name),
        timeout=min((limit for limit in limits if limit > 0), default=None),
        label=c10d_private.label(info.group),
        **_whereabouts(site, op),
    )


def _fault_on_nccl(
    arguments: Arguments, batched: bool, of_layout: bool, stands_in: bool
) -> CallFault | None:
    breach = nccl_rules.first_breach(arguments, batched=batched, of_layout=of_layout)
    if breach is None:
        return None
    if not breach.rule.error:
        return CallFault("wrong data", breach.what, breach.rule.fix)
    if stands_in:
        return CallFault("raises", breach.what, breach.rule.fix)
    return None  # NCCL itself raises, and a test may expect that


def _dtypes(arguments: Arguments) -> str:
    names = []
    for tensor in arguments.data:
        name = operators.dtype_name(tensor)
        names.append(f"sparse {name}" if tensor.is_sparse else name)
    return "/".join(dict.fromkeys(names))


def describe_new_group(world: Group, name: str, ranks: Sequence[int], caller: FrameType) -> Call:
    backend, timeout = c10d_private.new_group_options(caller)
    eager = c10d_private.is_eager(world.group)
    return Call(
        group=f"{world.name}:{name}",
        members=world.members,
        op=NEW_GROUP,
        listed=() if "fake" in backend else tuple(map(int, ranks)),
        nccl="nccl" in backend if eager else backend in ("nccl", "cuda:nccl"),
        eager=eager,
        torch_name=name,
        timeout=timeout.total_seconds() if timeout else None,
        **_whereabouts(call_sites.locate(caller), NEW_GROUP),
    )


def _whereabouts(site: Site, op: str) -> dict[str, Any]:
    file, line = site.place
    via = call_sites.entry_point(site.inside, op)
    callers = tuple(reversed(site.places[1:]))
    return {"file": file, "line": line, "callers": callers, "via": via, "handling": site.handling}
