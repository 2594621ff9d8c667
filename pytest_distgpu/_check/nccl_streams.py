"""The stream on which ProcessGroupNCCL runs each call, and what the call follows there.

Simulated GPUs put their calls in order by this. So does the search for missing waits elsewhere, as
the case in which the caller's only stream is the host. The source is `collective()` and
`pointToPoint()` in torch's ProcessGroupNCCL.cpp.

By gloo's own rules, collectives run side by side, and only a barrier follows the earlier ones
(AsyncBarrierWork in ProcessGroupGloo.cpp).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from . import c10d_private
from .operators import Arguments
from .stream_order import Clock

if TYPE_CHECKING:
    from torch import Tensor

_SIDE_BY_SIDE = 16  # collectives of gloo's. To take two for ordered can only hide a race.
# By `on_nccl`, the call whose outputs are filled by copies that later calls do not follow: in
# ProcessGroupNCCL::allgather, and in the wait for ProcessGroupGloo::_reduce_scatter_base.
_COPIED_AFTER = {True: "all_gather", False: "reduce_scatter_tensor"}


class Device(Protocol):
    """The streams of one GPU, or of the host."""

    def current(self) -> int: ...

    def new_stream(self) -> int: ...

    def record(self, stream: int) -> Clock: ...

    def wait(self, stream: int, event: Clock) -> None: ...


class Launch(NamedTuple):
    """How a call is made."""

    blocking: bool
    batched: bool
    on_nccl: bool  # else on gloo, by its own rules


@dataclass
class _CallQueue:
    stream: int  # of its async calls
    last_kernel: Clock = field(default_factory=dict)


class GroupStreams:
    """The communicators of one group on one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._communicators: dict[object, _CallQueue] = {}  # as `_choose` names them
        self._turns = itertools.cycle(range(_SIDE_BY_SIDE))

    def launch(
        self, arguments: Arguments, how: Launch, touch: Callable[[int, Tensor, bool], None]
    ) -> tuple[int, Clock]:
        """Gives a call to its stream. Returns that, and the event that a wait for it stands for.

        `touch` is called with the stream, each tensor of the call, and whether it is written.
        """
        __tracebackhide__ = True
        device = self._device
        communicator = self._communicator(self._choose(arguments, how))
        stream = caller = device.current()
        if not how.blocking:
            stream = communicator.stream
            device.wait(stream, device.record(caller))
        device.wait(stream, communicator.last_kernel)  # NCCL keeps them in order, on any streams
        if not how.on_nccl and arguments.operator.name == "barrier":
            for name, each in list(self._communicators.items()):
                if isinstance(name, tuple):
                    device.wait(stream, each.last_kernel)
        outputs, inputs = arguments.written_and_read()
        for tensor in inputs:
            touch(stream, tensor, False)
        copied_after = arguments.operator.name == _COPIED_AFTER[how.on_nccl]
        if copied_after:
            communicator.last_kernel = device.record(stream)
        for output in outputs:
            gathers = "gather" in arguments.operator.name
            for tensor in _beside_own_part(output, inputs) if gathers else (output,):
                touch(stream, tensor, True)
        event = device.record(stream)
        if not copied_after:
            communicator.last_kernel = event
        return stream, event

    def last_kernel(self) -> Clock:
        """The event that a blocking collective would follow."""
        return self._communicator(None).last_kernel

    def _choose(self, arguments: Arguments, how: Launch) -> object:
        """None for the group's communicator, a rank for that of a pair, or a turn of gloo's."""
        peer = arguments.peer
        if not how.on_nccl:
            return ("turn", next(self._turns)) if peer is None else peer
        # Each pair has a communicator for its plain messages, unless the group has a `device_id`.
        if peer is None or how.batched or c10d_private.is_eager(arguments.group):
            return None
        return peer

    def _communicator(self, name: object) -> _CallQueue:
        if name not in self._communicators:
            self._communicators[name] = _CallQueue(self._device.new_stream())
        return self._communicators[name]


def _beside_own_part(output: Tensor, inputs: list[Tensor]) -> Iterator[Tensor]:
    """A gather in place leaves this rank's own part of the output as it is."""
    storage_id = c10d_private.storage_id()
    for own in filter(c10d_private.has_storage, inputs):
        if c10d_private.has_storage(output) and storage_id(own) == storage_id(output):
            start = int(own.storage_offset() - output.storage_offset())
            inside = 0 <= start <= output.numel() - own.numel() and own.dtype == output.dtype
            if inside and output.is_contiguous() and own.is_contiguous():
                flat = output.detach().view(-1)
                yield from (flat[:start], flat[start + own.numel() :])
                return
    yield output
