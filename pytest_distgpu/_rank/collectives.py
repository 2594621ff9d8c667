"""Sees every collective of a rank, from kernels in torch's dispatcher.

Patching `torch.distributed` would miss C++ callers such as DDP's reducer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _torch_private
from .._messages import LOG_ERROR
from . import call_log, jitter, signatures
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
_plain_wait: Any = None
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
    global _library, _plain_wait, unavailable
    if _library is not None or unavailable:
        return
    import torch
    import torch.distributed as dist

    try:
        _plain_wait = dist.Work.wait
        _library = torch.library.Library("c10d", "IMPL")
        for name, (op, argument_names) in _torch_private.collective_ops().items():
            if name in signatures.OPERATORS:
                kernel = _kernel(op, signatures.OPERATORS[name], argument_names)
                _library.impl(name, kernel, "BackendSelect", with_keyset=True)
        call_log.watch_groups()
        dist.Work.wait = wait  # type: ignore[method-assign, assignment]
    except Exception as error:
        unavailable = f"{type(error).__name__}: {error}".splitlines()[0]
        detach()


def detach() -> None:
    global _library
    import torch.distributed as dist

    if _library is not None:
        _torch_private.destroy_library(_library)
        dist.Work.wait = _plain_wait  # type: ignore[method-assign]
        _library = None


def wait(work: Any, *limit: Any, **named_limit: Any) -> Any:
    """`Work.wait`. Its frame shows the watcher that a thread waits, and with what limit."""
    __tracebackhide__ = True
    try:
        return _plain_wait(work, *limit, **named_limit)
    except Exception:
        call_log.write(LOG_ERROR)
        raise


def _kernel(op: Any, operator: Operator, argument_names: Sequence[str]) -> Callable[..., Any]:
    import torch.distributed as dist

    below = _torch_private.keys_below_backend_select()
    unbox = dist.ProcessGroup.unbox
    group_at = argument_names.index("process_group")

    def kernel(keyset: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        data = signatures.tensors(arguments, operator.data)
        if data and data[0].is_meta:  # tracing: nothing is sent
            return op.redispatch(keyset & below, *arguments)
        group = unbox(arguments[group_at])
        # The dispatcher leaves out trailing arguments that have their default value.
        named = dict(zip(argument_names, arguments, strict=False))
        jitter.around_call()
        call_log.log(operator, group, arguments, named, data)
        for records in _recordings:
            records.append(_record(operator, group, named, data))
        try:
            result = op.redispatch(keyset & below, *arguments)
        except Exception:
            call_log.write(LOG_ERROR)
            raise
        jitter.around_call()
        return result

    return kernel


def _record(operator: Operator, group: Any, named: dict[str, Any], data: list[Any]) -> Collective:
    import torch.distributed as dist

    try:
        ranks = tuple(dist.get_process_group_ranks(group))
    except KeyError:  # built by hand, outside torch's registry
        ranks = tuple(range(group.size()))
    member = functools.partial(call_log.member, ranks)
    return Collective(
        operator.name,
        signatures.shapes(data),
        data[0].dtype if data else None,
        sum(tensor.numel() * tensor.element_size() for tensor in data),
        ranks,
        call_log.reduce_op(named) or None,
        member(named.get("root_rank")),
        member(named.get("dst", named.get("src"))),
    )
