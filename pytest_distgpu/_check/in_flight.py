"""Finds accesses to the tensors of an async call that has not been waited for.

Each call runs on the stream that ProcessGroupNCCL would give it, and all else that the rank does is
the host's. A race goes into the log and is not raised, so that no code under test can swallow it.

Simulated GPUs see the reads and writes of their own tensors, on any stream. Of those tensors, only
the freeing is looked for here.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from .._core import notices, procfs
from . import (
    c10d_private,
    call_log,
    call_sites,
    call_text,
    operands,
    race_reports,
    stand_in_order,
    terms,
)
from .log_format import ON_GPU, POINT_TO_POINT, Access, Call, Entry, Line, Place, Race
from .nccl_streams import GroupStreams, Launch
from .operands import Operands
from .operator_watch import Watch
from .operators import Arguments
from .patches import Function, Patches
from .regions import WHOLE, Region, region
from .storage_uses import StorageUses, Use
from .stream_order import HOST, Clock, StreamOrder

if TYPE_CHECKING:
    from torch import Tensor


class _HostStreams:
    """The device of `nccl_streams` on which the caller's only stream is the host."""

    def __init__(self) -> None:
        self.order = StreamOrder()
        self.uses: StorageUses[Call] = StorageUses()
        self.simulated_uses: StorageUses[Call] = StorageUses()  # they need no watch
        self.ticks = itertools.count(1)
        self._streams = itertools.count()

    def current(self) -> int:
        return HOST

    def new_stream(self) -> int:
        return next(self._streams)

    def record(self, stream: int) -> Clock:
        if stream == HOST:  # every stream follows the host already
            return {}
        return self.order.record(stream, next(self.ticks))

    def wait(self, stream: int, event: Clock) -> None:
        if stream == HOST:
            for uses in (self.uses, self.simulated_uses):
                if uses.busy:
                    uses.drop(event)
        elif event.keys() - {stream}:
            self.order.wait(stream, event)

    def racing(self, stream: int, storage: Any, part: Region, writes: bool) -> Use[Call] | None:
        def follows(use: Use[Call]) -> bool:
            followed = self.order.last_tick_followed(stream, use.stream)
            return stream == use.stream or use.tick <= followed

        return self.uses.racing(storage, part, writes, follows)


class _CallbackState(threading.local):
    unchecked = False


_thread = _CallbackState()
_host = _HostStreams()
_uses, _simulated_uses = _host.uses, _host.simulated_uses
_groups: dict[str, GroupStreams] = defaultdict(lambda: GroupStreams(_host))
_watch: Watch | None = None


def install(patches: Patches) -> None:
    global _watch
    import torch

    _watch = _watch or Watch(_uses.busy, _see)
    _watch.install(patches)
    # These touch memory, or wait, without an operator.
    patches.wrap(torch.UntypedStorage, "resize_", _resizing)
    for module in (torch.cuda, torch.cpu, getattr(torch, "accelerator", None)):
        patches.wrap(module, "synchronize", _synchronizing)
    patches.wrap(torch.distributed.ProcessGroup, c10d_private.WAIT_FOR_ALL, _synchronizing)


def reset() -> None:
    """Forgets the calls of an earlier test, or of the process that this one was forked from."""
    _host.order = StreamOrder()  # in a fork, another thread may have held its lock
    _uses.clear()
    _simulated_uses.clear()
    _groups.clear()
    stand_in_order.reset()
    if _watch:
        _watch.reset()


procfs.in_forks(reset)


def unwatched(function: Function, *args: Any) -> Any:
    """Calls into the backend, whose own use of a call's tensors is no race."""
    __tracebackhide__ = True
    if _watch:
        return _watch.hiding(function, *args)
    return function(*args)


def unchecked(callback: Function) -> Function:
    """For a future's callback, which follows calls that the rest of the program does not."""

    def call(future: Any) -> Any:
        __tracebackhide__ = True
        before, _thread.unchecked = _thread.unchecked, True
        try:
            return callback(future)
        finally:
            _thread.unchecked = before

    call_sites.pass_through(call)
    return call


def catch_up(entry: Entry) -> None:
    """Where gloo stands in for NCCL, has the collectives end that NCCL would before this call."""
    if stand_in_order.applies(entry.call):
        unwatched(stand_in_order.end_those_before, entry)


def _shares_memory(arguments: Arguments) -> bool:
    """Whether a new call and one in flight use the same bytes, one of them to write."""
    if not _uses.busy:
        return False
    for writes, tensors in zip((True, False), arguments.written_and_read(), strict=True):
        for tensor in filter(c10d_private.has_storage, tensors):
            is_busy = c10d_private.storage_id()(tensor) in _uses.busy
            if is_busy and _host.racing(HOST, tensor.untyped_storage(), _region(tensor), writes):
                return True
    return False


def started(entry: Entry, arguments: Arguments) -> Clock | None:
    """Gives a call its accesses. Returns the event of its end, if that has to be waited for."""
    call = entry.call
    if call.blocking or _shares_memory(arguments):
        catch_up(entry)
    if not call.watched and not _uses.busy and not _simulated_uses.busy:
        return None
    simulated = terms.gpus_are_simulated and arguments.any_tensor.is_cuda
    # A blocking message is an async one that is waited for at once.
    how = Launch(call.blocking and call.op not in POINT_TO_POINT, call.batched, call.nccl)
    give = functools.partial(_give_simulated if simulated else _give, call)
    _, event = _groups[call.group].launch(arguments, how, give)
    if call.on_both:
        finished(_groups[call.group + ON_GPU].last_kernel())
    if not call.watched:  # it blocks, or torch waits for it where we cannot see
        finished(event)
        return None
    if _watch and not call.background and not simulated:
        _watch.start()
    return event


def _region(tensor: Tensor) -> Region:
    offset, itemsize = int(tensor.storage_offset()), tensor.itemsize
    if tensor.is_contiguous():
        return Region(offset * itemsize, tensor.nbytes)
    return region(offset, tensor.shape, tensor.stride(), itemsize)


def _give(call: Call, stream: int, tensor: Tensor, writes: bool) -> None:
    """Gives a stream one access of a call."""
    if not c10d_private.has_storage(tensor):
        return
    is_busy = c10d_private.storage_id()(tensor) in _uses.busy
    if not is_busy and not call.watched:
        return
    storage, part = tensor.untyped_storage(), _region(tensor)
    if is_busy and (earlier := _host.racing(stream, storage, part, writes)):
        _report(earlier, "writes" if writes else "reads", call.name)
    if call.watched and part.run:
        # A collective keeps only its tensor, where a message has the allocator keep the memory.
        kept = call.nccl and call.op in POINT_TO_POINT
        holder = None if kept else c10d_private.sole_holder(tensor, storage)
        _uses.add(storage, Use(stream, next(_host.ticks), part, writes, holder, call))


def _give_simulated(call: Call, stream: int, tensor: Tensor, writes: bool) -> None:
    # A message has the allocator keep its memory, even if the storage is resized.
    if call.watched and call.op not in POINT_TO_POINT and c10d_private.has_storage(tensor):
        storage = tensor.untyped_storage()
        holder = c10d_private.sole_holder(tensor, storage)
        _simulated_uses.add(storage, Use(stream, next(_host.ticks), WHOLE, writes, holder, call))


def finished(event: Clock) -> None:
    """The host has waited for a call."""
    _host.wait(HOST, event)
    if _watch:
        _watch.pause_if_idle()


def refused(call: Call) -> None:
    """The backend has raised instead of starting a call, so there is nothing to wait for."""
    _stop_watching(lambda each: each is call)


def _synchronize(*, gloo_too: bool) -> None:
    """The host waits for every call of NCCL's. gloo's threads are on no device."""
    unwatched(stand_in_order.end_all)
    _stop_watching(lambda call: gloo_too or call.nccl)


def _stop_watching(is_over: Callable[[Call], bool]) -> None:
    for uses in (_uses, _simulated_uses):
        uses.drop_if(is_over)
    if _watch:
        _watch.pause_if_idle()


def _see(operator: Operands, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Checks the accesses of an operator that is about to run."""
    storage_id = c10d_private.storage_id()
    for tensor, writes in operator.accesses(args, kwargs):
        if not c10d_private.has_storage(tensor) or storage_id(tensor) not in _uses.busy:
            continue
        if operator.name == operands.FUNCTIONAL_WAIT:  # a handle can be registered with its tensor
            _synchronize(gloo_too=True)
        elif operator.replaces_storage:
            replaces_storage(tensor, args, operator.title)
        else:
            _touch(tensor, writes, operator.title, args)


def _touch(tensor: Tensor, writes: bool, op: str, args: tuple[Any, ...]) -> None:
    storage = tensor.untyped_storage()
    earlier = _host.racing(HOST, storage, _region(tensor), writes)
    if earlier and operands.selects(op, args, tensor):
        parts = operands.selected(op, args)
        races = (_host.racing(HOST, storage, part, writes) for part in parts)
        earlier = next(filter(None, races), None)
    if earlier:
        _report(earlier, "writes" if writes else "reads", op)


def replaces_storage(tensor: Tensor, args: tuple[Any, ...], op: str) -> None:
    """The tensor is about to get another storage, which frees its own if nothing else holds it."""
    if not (_uses.busy or _simulated_uses.busy) or not c10d_private.has_storage(tensor):
        return
    storage = tensor.untyped_storage()
    others = (getattr(value, "untyped_storage", lambda own=value: own)() for value in args[1:2])
    if all(other is not storage for other in others):
        for use in (*_uses.of(storage), *_simulated_uses.of(storage)):
            if use.holder == c10d_private.tensor_id(tensor):
                _report(use, "frees", op)


def _report(use: Use[Call], verb: str, op: str) -> bool:
    """Reports a race of the present access with a call's. Says whether it fails the test."""
    if _thread.unchecked:
        return False
    if call_log.has_race:
        return True
    call, site = use.label, call_sites.locate(sys._getframe(1))
    own = _lines((call.file, call.line), call.inside)
    earlier = Access(call.name, "writes" if use.writes else "reads", own, call.via)
    lines = _lines(site.place, call_sites.library_lines(site.inside))
    later = Access(op, verb, lines, call_sites.entry_point(site.inside, ""))
    race = Race("wait", earlier, later, call_text.describe(call), _rules(call))
    if package := terms.package_among(call.maker, terms.current.allow_races_in):
        notices.add(race_reports.allowed(race, package))
        return False
    return call_log.log_race(race)


def _lines(place: Place, inside: tuple[Line, ...]) -> tuple[Line, ...]:
    return (Line(*place, ""), *inside) if place[0] else inside


def _rules(call: Call) -> Literal["gloo", "stand-in", "gpu"]:
    if not call.nccl:
        return "gloo"
    return "gpu" if call.on_gpu else "stand-in"


def _resizing(plain: Function) -> Function:
    def resize(storage: Any, size: int) -> Any:
        __tracebackhide__ = True
        if (_uses.busy or _simulated_uses.busy) and size != storage.nbytes():
            uses = _uses.of(storage) or _simulated_uses.of(storage)
            if uses and _report(uses[-1], "frees", "resize_"):
                return storage  # the test has failed, and need not crash as well
        return plain(storage, size)

    return resize


def _synchronizing(plain: Function) -> Function:
    def wait_for_all(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _synchronize(gloo_too=False)
        return plain(*args, **kwargs)

    return wait_for_all
