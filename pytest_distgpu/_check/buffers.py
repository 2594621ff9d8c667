"""Under strict, finds accesses to the tensors of an async call that has not been waited for.

Each group is a stream of `races.Order`, and everything else that the rank does is the host's.
A race goes into the log and is not raised, so that no code under test can swallow it.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .._core import torch_private
from . import c10d_private, call_log, call_sites, operands
from .log_format import LOG_RACE, POINT_TO_POINT, Call, Entry, Race, encode
from .patches import Function, Patches
from .races import HOST, Event, Order, Stream
from .regions import WHOLE, Region, region
from .signatures import Operator

in_flight = False  # some watched call has not been waited for
_order: Order[tuple[Call, str]] = Order()
_pairs: dict[str, set[Stream]] = defaultdict(set)  # the streams of each group's plain messages
_patches = Patches()
_mode: Any = None
_mode_is_shared = _reported = False


def share_mode(shared: bool) -> None:
    """Says whether another dispatch mode calls `see()`, so that strict needs none of its own."""
    global _mode_is_shared
    _mode_is_shared = shared


def configure(strict: bool) -> None:
    """Starts or stops watching, before a test."""
    global _order, _mode, _reported, in_flight
    _order, _reported, in_flight = Order(), False, False
    _pairs.clear()
    _patches.undo()
    if _mode is not None:
        c10d_private.remove_mode(_mode)
        _mode = None
    if not strict:
        return
    import torch

    # These touch memory, or wait, without an operator.
    for name in ("tolist", "numpy"):
        _patches.wrap(torch.Tensor, name, functools.partial(_reading, name))
    _patches.wrap(torch.UntypedStorage, "resize_", _resizing)
    for module in (torch.cuda, torch.cpu, getattr(torch, "accelerator", None)):
        _patches.wrap(module, "synchronize", _synchronizing)
    _patches.wrap(torch.distributed.ProcessGroup, c10d_private.WAIT_FOR_ALL, _synchronizing)
    if not _mode_is_shared:
        _mode = _mode_class()()
        c10d_private.push_mode(_mode)


def started(entry: Entry, operator: Operator, arguments: Sequence[Any]) -> Event | None:
    """Gives a call its accesses. Returns the event of its end, if that has to be waited for."""
    global in_flight
    call = entry.call
    if not call.watched and not in_flight:
        return None
    stream: Stream = call.group
    if call.op in POINT_TO_POINT and not call.batched:
        _pairs[call.group].add(stream := (call.group, call.peer))
    in_flight = True
    for storage, part, writes in _accesses_of(entry, operator, arguments):
        label = call, "output" if writes else "input"
        if earlier := _order.access(stream, storage, part, writes, label):
            _report(earlier, "writes" if writes else "reads", call.op)
    if stream == call.group:  # the end of a collective is taken for the end of earlier messages
        for pair in _pairs.pop(call.group, ()):
            _order.wait(stream, _order.record(pair))
    event = _order.record(stream)
    if call.watched:
        return event
    finished(event)  # it blocks, or torch waits for it where we cannot see
    return None


def _accesses_of(
    entry: Entry, operator: Operator, arguments: Sequence[Any]
) -> Iterator[tuple[Any, Region, bool]]:
    """The storage and the region of each tensor of a call, and whether the call writes it."""
    call = entry.call
    outputs, inputs = operator.operands(arguments)
    sends_only = {"send": True, "broadcast": entry.rank == call.root}.get(call.op, False)
    if sends_only or (call.op == "reduce" and entry.rank != call.root):
        outputs, inputs = [], outputs
    read = [_memory(tensor) for tensor in inputs if c10d_private.has_storage(tensor)]
    yield from ((storage, part, False) for storage, part in read)
    for storage, part in map(_memory, filter(c10d_private.has_storage, outputs)):
        parts = [part]
        # A gather in place leaves this rank's own part of the output as it is.
        for own in (own for other, own in read if other is storage and "gather" in call.op):
            if not part.repeats and part.start <= own.start and own.stop <= part.stop:
                before, after = own.start - part.start, part.stop - own.stop
                parts = [Region(part.start, before), Region(own.stop, after)]
        yield from ((storage, each, True) for each in parts)


def _memory(tensor: Any) -> tuple[Any, Region]:
    part = region(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
    return tensor.untyped_storage(), part


def finished(event: Event) -> None:
    """The host has waited for a call."""
    _order.wait(HOST, event)
    if _order.is_finished():
        synchronize()


def finisher(event: Event) -> Function:
    """Calls `finished()`, unless another test has begun by then."""
    order = _order
    return lambda: finished(event) if order is _order else None


def synchronize() -> None:
    """The host has waited for every call."""
    global in_flight
    _order.synchronize()
    in_flight = False


def see(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Checks the accesses of an operator that is about to run on plain tensors."""
    for tensor, writes in operands.of(operator, args, kwargs):
        _touch(tensor, writes, operator.__name__.partition(".")[0], args)


def _touch(tensor: Any, writes: bool, op: str, args: Sequence[Any] = ()) -> None:
    with torch_private.no_torch_function()():
        if not c10d_private.has_storage(tensor) or not _order.is_in_use(tensor.untyped_storage()):
            return
        if op == "wait_tensor":  # a handle can be registered with its tensor, and waited for so
            synchronize()
            return
        storage, whole = _memory(tensor)
        earlier = _order.access(HOST, storage, whole, writes, _NO_LABEL)
        if earlier and operands.selects(op, args, tensor):
            parts = operands.selected(op, args)
            races = (_order.access(HOST, storage, part, writes, _NO_LABEL) for part in parts)
            earlier = next(filter(None, races), None)
        if earlier:
            _report(earlier, "writes" if writes else "reads", op)


_NO_LABEL: Any = None  # the host's accesses are not remembered


def _report(earlier: tuple[Call, str], verb: str, op: str) -> None:
    global _reported
    if not _reported:
        _reported = True
        site = call_sites.locate(sys._getframe(1))
        via = call_sites.entry_point(site.inside, "")
        call_log.write(LOG_RACE + encode(Race(*earlier, verb, op, site.place, via)))


def _reading(name: str, plain: Function) -> Function:
    def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if in_flight:
            _touch(tensor, False, name)
        return plain(tensor, *args, **kwargs)

    return read


def _resizing(plain: Function) -> Function:
    def resize(storage: Any, size: int) -> Any:
        __tracebackhide__ = True
        moves = in_flight and size != storage.nbytes()
        if moves and (earlier := _order.access(HOST, storage, WHOLE, True, _NO_LABEL)):
            _report(earlier, "frees", "resize_")
            return storage  # the test has failed, and need not crash as well
        return plain(storage, size)

    return resize


def _synchronizing(plain: Function) -> Function:
    def wait_for_all(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        synchronize()
        return plain(*args, **kwargs)

    return wait_for_all


@functools.cache
def _mode_class() -> Any:
    bare = c10d_private.bare

    class Watch(c10d_private.mode_class()):  # type: ignore[misc]
        """Sees every operator of the test's thread and of its backward passes."""

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            __tracebackhide__ = True
            kwargs = kwargs or {}
            if in_flight and c10d_private.schema(operator):
                if c10d_private.leaves_it_to_a_subclass(types):
                    return NotImplemented
                # Under inference_mode() these arrive whole, and only their parts show what is read.
                if parts := operands.decomposition(operator):
                    c10d_private.push_mode(self)
                    try:
                        return parts(*args, **kwargs)
                    finally:
                        c10d_private.remove_mode(self)
                see(operator, args, kwargs)
            return bare(operator)(*args, **kwargs)

    torch_private.hide_from_compiler(Watch.__torch_dispatch__)
    return Watch
