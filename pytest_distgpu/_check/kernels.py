"""Sees every collective of a rank, from kernels in torch's dispatcher.

Patching `torch.distributed` would miss C++ callers such as DDP's reducer.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._core import torch_private
from . import (
    c10d_private,
    call_log,
    call_sites,
    groups,
    handles,
    in_flight,
    jitter,
    operators,
    waits,
)
from .log_format import LOG_REFUSED, Entry
from .operators import Arguments, global_rank
from .patches import Function, Patches

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Collective:
    """One call, as `record_collectives()` gives it. Ranks are global ranks."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype | None
    nbytes: int
    ranks: tuple[int, ...]
    reduce_op: str | None
    root: int | None
    peer: int | None


class _KernelState(threading.local):
    repeats_a_barrier = False


_thread = _KernelState()
_recordings: list[list[Collective]] = []
_library: Any = None
_patches = Patches()
unavailable: str | None = None


@contextlib.contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Yields a list that grows with each collective, send and receive that this rank makes."""
    _register()
    if unavailable:
        raise RuntimeError(f"record_collectives() cannot work on this torch: {unavailable}")
    records: list[Collective] = []
    _recordings.append(records)
    try:
        yield records
    finally:
        _recordings[:] = [other for other in _recordings if other is not records]


def attach() -> None:
    """Readies the check for the next test, or leaves the reason why not in `unavailable`."""
    _register()
    handles.reset()
    in_flight.reset()


def _register() -> None:
    global _library, unavailable
    if _library is not None or unavailable:
        return
    import torch

    try:
        _library = torch.library.Library("c10d", "IMPL")
        ops = torch_private.collective_ops()
        if "allreduce_" not in ops:
            raise LookupError("collectives do not go through the dispatcher")
        for name, (op, arguments) in ops.items():
            if "process_group" in arguments:
                _library.impl(name, _kernel(name, op, arguments), "BackendSelect", with_keyset=True)
        handles.install()
        in_flight.install(_patches)
        _patches.wrap(sys.modules[c10d_private.C10D], c10d_private.NAME_GROUP, _naming_group)
        groups.watch()
    except Exception as error:
        unavailable = f"{type(error).__name__}: {error}".splitlines()[0]
        detach()


def detach() -> None:
    global _library
    if _library is not None:
        torch_private.destroy_library(_library)
        _library = None
    handles.reset()
    in_flight.reset()
    handles.uninstall()
    _patches.undo()
    waits.markers.clear()


def _naming_group(plain: Function) -> Function:
    def name_group(ranks: Sequence[int], use_hashed_name: bool) -> Any:
        name = plain(ranks, use_hashed_name)
        try:
            call_log.log_new_group(name, ranks, sys._getframe(1), members_only=use_hashed_name)
        except Exception as error:
            call_log.give_up(error)
        return name

    return name_group


def _kernel(name: str, op: Any, names: Sequence[str]) -> Function:
    import torch.distributed as dist

    operator = operators.OPERATORS.get(name)
    below = torch_private.keys_below_backend_select()
    redispatch = torch_private.redispatcher(op)
    unobserved = torch_private.no_torch_function()
    unbox = dist.ProcessGroup.unbox
    positions = operators.positions(names)
    group_at = positions["process_group"]

    def kernel(keyset: Any, *values: Any) -> Any:
        __tracebackhide__ = True
        entry = None
        with unobserved():  # a tensor subclass or a mode must not see us read shapes
            if operator is None:
                call_log.leave_out(f"the check does not know the operator c10d::{name}")
            elif not _is_traced(values) and not _thread.repeats_a_barrier:
                arguments = Arguments(operator, positions, values, unbox(values[group_at]))
                entry = _observe(arguments, sys._getframe().f_back)
        try:
            if entry and entry.call.on_both:
                _repeat_on_nccl(unbox(values[group_at]), entry.call.blocking)
            return in_flight.unwatched(redispatch, keyset & below, *values)
        except Exception:
            call_log.write(f"{LOG_REFUSED}{entry.position if entry else ''}")
            if entry:
                in_flight.refused(entry.call)
            raise

    torch_private.hide_from_compiler(kernel)
    waits.markers[kernel.__code__] = "operator"
    return kernel


def _observe(arguments: Arguments, caller: FrameType | None) -> Entry | None:
    jitter.around_call()
    entry = None
    try:
        how = handles.circumstances(arguments, caller)
        if entry := call_log.log(arguments, how, caller):
            handles.started(entry, arguments, how)
    except Exception as error:  # the call is for the backend to accept or refuse
        call_log.give_up(error)
    if _recordings and not call_sites.is_quiet(caller):
        for records in _recordings:
            records.append(_record(arguments))
    return entry


def _repeat_on_nccl(group: Any, blocking: bool) -> None:
    """torch gives a barrier to gloo in a group that has both. On plain NCCL it would connect."""
    __tracebackhide__ = True
    import torch

    options = c10d_private.core()._distributed_c10d.BarrierOptions()
    options.device = torch.device("cuda", torch.cuda.current_device())
    options.device_ids = [options.device.index]
    _thread.repeats_a_barrier = True
    try:
        with handles.unnoticed():
            work = group.barrier(options)
            if blocking and work is not None:
                work.wait()
    finally:
        _thread.repeats_a_barrier = False


def _is_traced(values: Sequence[Any]) -> bool:
    """Nothing is sent for meta and fake tensors."""
    for value in values[:2]:
        while isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, sys.modules["torch"].Tensor):
            return bool(value.is_meta)
    return False  # no tensors, which the backend is about to refuse


def _record(arguments: Arguments) -> Collective:
    import torch.distributed as dist

    try:
        ranks = tuple(dist.get_process_group_ranks(arguments.group))
    except KeyError:  # built by hand, outside torch's registry
        ranks = tuple(range(arguments.group.size()))
    data = arguments.data
    return Collective(
        arguments.operator.name,
        operators.shapes(data),
        data[0].dtype if data else None,
        sum(part.nbytes for tensor in data for part in torch_private.dense_parts(tensor)),
        ranks,
        arguments.reduce_op or None,
        global_rank(arguments.root, ranks),
        global_rank(arguments.peer, ranks),
    )
