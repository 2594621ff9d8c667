"""Sees every collective of a rank, from kernels in torch's dispatcher.

Patching `torch.distributed` would miss C++ callers such as DDP's reducer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core import torch_private
from . import call_log, call_sites, jitter, signatures
from .log_format import LOG_ERROR, LOG_REFUSED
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
_replaced: dict[tuple[Any, str], Any] = {}
unavailable: str | None = None


@contextlib.contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Yields a list that grows with each collective, send and receive that this rank makes."""
    attach()
    if unavailable:
        raise RuntimeError(f"record_collectives() cannot work on this torch: {unavailable}")
    records: list[Collective] = []
    _recordings.append(records)
    try:
        yield records
    finally:
        _recordings[:] = [other for other in _recordings if other is not records]


def attach() -> None:
    """Registers the kernels, or leaves the reason in `unavailable`."""
    global _library, unavailable
    if _library is not None or unavailable:
        return
    import torch

    try:
        _library = torch.library.Library("c10d", "IMPL")
        ops = torch_private.collective_ops()
        if "allreduce_" not in ops:
            raise LookupError("collectives do not go through the dispatcher")
        for name in sorted(ops.keys() & signatures.OPERATORS.keys()):
            op, arguments = ops[name]
            operator = dataclasses.replace(signatures.OPERATORS[name], arguments=tuple(arguments))
            _library.impl(name, _kernel(op, operator), "BackendSelect", with_keyset=True)
        _replace(torch.distributed.Work, "wait", _wait)
        _replace(torch_private.future_class(), "wait", _wait)
        _replace(torch_private.future_class(), "value", _value)
        call_log.watch_groups()
    except Exception as error:
        unavailable = f"{type(error).__name__}: {error}".splitlines()[0]
        detach()


def detach() -> None:
    global _library
    if _library is not None:
        torch_private.destroy_library(_library)
        _library = None
    while _replaced:
        (kind, name), plain = _replaced.popitem()
        setattr(kind, name, plain)


def is_attached() -> bool:
    return _library is not None


def _replace(kind: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    plain = _replaced[kind, name] = getattr(kind, name)
    wrapper = wrap(plain)
    torch_private.hide_from_compiler(wrapper)
    setattr(kind, name, wrapper)


def _wait(plain: Callable[..., Any]) -> Callable[..., Any]:
    def wait(work: Any, *limit: Any, **named_limit: Any) -> Any:
        """Its frame shows the watcher that a thread waits, and with what limit."""
        __tracebackhide__ = True
        try:
            result = plain(work, *limit, **named_limit)
        except Exception:
            call_log.write(LOG_ERROR)
            raise
        jitter.around_call()
        return result

    return wait


def _value(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def value(future: Any) -> Any:
        __tracebackhide__ = True
        try:
            return plain(future)
        except Exception:
            call_log.write(LOG_ERROR)
            raise

    return value


def _kernel(op: Any, operator: Operator) -> Callable[..., Any]:
    import torch.distributed as dist

    below = torch_private.keys_below_backend_select()
    redispatch = torch_private.redispatcher(op)
    unobserved = torch_private.no_torch_function()
    unbox = dist.ProcessGroup.unbox
    group_at = operator.arguments.index("process_group")

    def kernel(keyset: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        with unobserved():  # a tensor subclass or a mode must not see us read shapes
            if not _is_traced(operator, arguments):
                group = unbox(arguments[group_at])
                jitter.around_call()
                call_log.log(operator, group, arguments, sys._getframe().f_back)
                if _recordings and not call_sites.is_quiet(sys._getframe().f_back):
                    for records in _recordings:
                        records.append(_record(operator, group, arguments))
        try:
            return redispatch(keyset & below, *arguments)
        except Exception:
            call_log.write(LOG_REFUSED)
            raise

    torch_private.hide_from_compiler(kernel)
    return kernel


def _is_traced(operator: Operator, arguments: Sequence[Any]) -> bool:
    """Nothing is sent for meta and fake tensors."""
    try:
        return bool(operator.any_tensor(arguments).is_meta)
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
