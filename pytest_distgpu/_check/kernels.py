"""Sees every collective of a rank, from kernels in torch's dispatcher.

Patching `torch.distributed` would miss C++ callers such as DDP's reducer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._core import torch_private
from . import (
    buffers,
    c10d_private,
    call_log,
    call_sites,
    groups,
    handles,
    jitter,
    signatures,
    waits,
)
from .log_format import LOG_REFUSED
from .patches import Function, Patches
from .signatures import Operator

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
    handles.configure(call_log.strict and not unavailable)
    buffers.configure(call_log.strict and not unavailable)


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
        handles.install(_patches)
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
    handles.configure(False)
    buffers.configure(False)
    _patches.undo()
    waits.markers.clear()


def _naming_group(plain: Function) -> Function:
    def name_group(ranks: Sequence[int], use_hashed_name: bool) -> Any:
        name = plain(ranks, use_hashed_name)
        try:
            if not use_hashed_name:
                call_log.log_new_group(name, ranks, sys._getframe(1))
        except Exception as error:
            call_log.give_up(error)
        return name

    return name_group


def _kernel(name: str, op: Any, names: Sequence[str]) -> Function:
    import torch.distributed as dist

    known = signatures.OPERATORS.get(name)
    operator = known and dataclasses.replace(known, arguments=tuple(names))
    below = torch_private.keys_below_backend_select()
    redispatch = torch_private.redispatcher(op)
    unobserved = torch_private.no_torch_function()
    unbox = dist.ProcessGroup.unbox
    group_at = names.index("process_group")

    def kernel(keyset: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        with unobserved():  # a tensor subclass or a mode must not see us read shapes
            if operator is None:
                call_log.leave_out(f"the check does not know the operator c10d::{name}")
            elif not _is_traced(operator, arguments):
                _observe(operator, unbox(arguments[group_at]), arguments, sys._getframe().f_back)
        try:
            return redispatch(keyset & below, *arguments)
        except Exception:
            call_log.write(LOG_REFUSED)
            raise

    torch_private.hide_from_compiler(kernel)
    waits.markers[kernel.__code__] = "operator"
    return kernel


def _observe(
    operator: Operator, group: Any, arguments: Sequence[Any], caller: FrameType | None
) -> None:
    jitter.around_call()
    try:
        how = handles.how(operator, caller)
        entry = call_log.log(operator, group, arguments, how, caller)
        if entry and (call_log.strict or not entry.call.blocking):
            handles.started(entry, operator, arguments)
    except Exception as error:  # the call is for the backend to accept or refuse
        call_log.give_up(error)
    if _recordings and not call_sites.is_quiet(caller):
        for records in _recordings:
            records.append(_record(operator, group, arguments))


def _is_traced(operator: Operator, arguments: Sequence[Any]) -> bool:
    """Nothing is sent for meta and fake tensors."""
    try:
        first = arguments[0]
        while isinstance(first, list):
            first = first[0] if first else operator.any_tensor(arguments)
        return bool(first.is_meta)
    except IndexError:  # no tensors, which the backend is about to refuse
        return False


def _record(operator: Operator, group: Any, arguments: Sequence[Any]) -> Collective:
    import torch.distributed as dist

    try:
        ranks = tuple(dist.get_process_group_ranks(group))
    except KeyError:  # built by hand, outside torch's registry
        ranks = tuple(range(group.size()))
    named = operator.named(arguments)
    data = signatures.tensors(arguments, operator.data)
    return Collective(
        operator.name,
        signatures.shapes(data),
        data[0].dtype if data else None,
        sum(part.nbytes for tensor in data for part in torch_private.dense_parts(tensor)),
        ranks,
        signatures.reduce_op(named) or None,
        signatures.root(named, ranks),
        signatures.peer(named, ranks),
    )
