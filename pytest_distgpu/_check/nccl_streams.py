"""The stream on which ProcessGroupNCCL runs each call, and what the call follows there.

Simulated GPUs put their calls in order by this. So does the search for missing waits elsewhere, as
the case in which the caller's only stream is the host. The source is `collective()` and
`pointToPoint()` in torch's ProcessGroupNCCL.cpp.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from . import c10d_private
from .operators import Arguments
from .stream_order import Clock

if TYPE_CHECKING:
    from torch import Tensor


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
class _Communicator:
    stream: int  # of its async calls
    last_kernel: Clock = field(default_factory=dict)


class GroupStreams:
    """The communicators of one group on one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._communicators: dict[int | None, _Communicator] = {}  # by the pair's other rank

    def launch(
        self, arguments: Arguments, how: Launch, touch: Callable[[int, Tensor, bool], None]
    ) -> tuple[int, Clock]:
        """Gives a call to its stream. Returns that, and the event that a wait for it stands for.

        `touch` is called with the stream, each tensor of the call, and whether it is written.
        """
        __tracebackhide__ = True
        device = self._device
        # Each pair has a communicator for its plain messages, unless the group has a `device_id`.
        shared = how.batched or c10d_private.is_eager(arguments.group)
        communicator = self._communicator(None if shared else arguments.peer)
        stream = caller = device.current()
        if not how.blocking:
            stream = communicator.stream
            device.wait(stream, device.record(caller))
        device.wait(stream, communicator.last_kernel)  # NCCL keeps them in order, on any streams
        outputs, inputs = arguments.written_and_read()
        for tensor in inputs:
            touch(stream, tensor, False)
        # ProcessGroupNCCL::allgather fills its list by copies, of which NCCL knows nothing.
        copied_after = how.on_nccl and arguments.operator.name == "all_gather"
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

    def _communicator(self, peer: int | None) -> _Communicator:
        if peer not in self._communicators:
            self._communicators[peer] = _Communicator(self._device.new_stream())
        return self._communicators[peer]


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
