"""Keeps the order of streams, from the events and waits that the device reports.

Work runs at once, so nothing ever waits. A stream is known here by its *key*, one number for its
id and its GPU.
"""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict, deque
from collections.abc import Callable

from .._check.stream_order import HOST, Clock, StreamOrder
from .._core.clock import clock
from . import gpus, native, unsupported

_MOST_GPUS = 64  # kMostGpus in csrc/streams.h
_FIRST_NCCL_STREAM = 1000  # kFirstNcclStream in csrc/memory.h
_POOL, _PRIORITIES = 32, 4  # kPoolSize and kPriorities in csrc/streams.h
_DEBUG_MODES = ("default", "warn", "error")

order = StreamOrder()
makers: dict[int, int] = {}  # for each stream of the pool, the site that last asked for it
sync_debug_mode = 0
# Called with a stream's key before the host waits for it, or with None before it waits for all.
before_host_waits: list[Callable[[int | None], None]] = []

_nccl_streams: dict[int, list[int]] = defaultdict(list)  # of each GPU
_nccl_ids = itertools.count(_FIRST_NCCL_STREAM, 2)  # each is followed by its twin
_copies: dict[int, int] = {}  # for each stream, the tick of an async copy that may be in flight
_sleeps: dict[int, tuple[int, int]] = {}  # for each stream, its last sleep's tick and all cycles
_queries: deque[bool] = deque(maxlen=2)  # whether the host had waited for each of the last events

# What the device keeps of an event: its stream, tick and time, the cycles that its stream had
# slept, and the streams and ticks of its clock.
RecordedEvent = tuple[int, int, float, int, tuple[int, ...], tuple[int, ...]]


def _clock_of(event: RecordedEvent) -> Clock:
    return dict(zip(event[4], event[5], strict=True))


def key(gpu: int, stream_id: int) -> int:
    return stream_id * _MOST_GPUS + gpu


def id_and_gpu(stream: int) -> tuple[int, int]:
    return divmod(stream, _MOST_GPUS)


def current(gpu: int) -> int:
    return key(gpu, native.get_stream(gpu))


def name(stream: int) -> str:
    if stream == HOST:
        return "the host"
    stream_id, gpu = id_and_gpu(stream)
    if is_nccls(stream):
        return f"NCCL's stream on cuda:{gpu}"
    return f"stream {stream_id} of cuda:{gpu}" if stream_id else f"the default stream of cuda:{gpu}"


@native.hook
def note_maker(stream: int, site: int) -> None:
    makers[stream] = site


def _streams_of(gpu: int) -> list[int]:
    """Each stream of a GPU that can have been given work."""
    streams = [key(gpu, 0), *_nccl_streams[gpu]]
    for level in range(_PRIORITIES):
        used = min(native.streams_handed_out(gpu, level), _POOL)
        streams += (key(gpu, level * _POOL + index + 1) for index in range(used))
    return streams


def priority(stream_id: int) -> int:
    return -((stream_id - 1) // _POOL) if 0 < stream_id < _FIRST_NCCL_STREAM else 0


def new_nccl_stream(gpu: int) -> int:
    stream = key(gpu, next(_nccl_ids))
    _nccl_streams[gpu].append(stream)
    return stream


def is_nccls(stream: int) -> bool:
    return id_and_gpu(stream)[0] >= _FIRST_NCCL_STREAM


def own_streams(gpu: int) -> list[int]:
    """The streams of a GPU that are not NCCL's."""
    return [stream for stream in _streams_of(gpu) if not is_nccls(stream)]


def twin(nccl_stream: int) -> int:
    """A stream that is given no work, and on which to record an earlier event of NCCL's stream."""
    return nccl_stream + _MOST_GPUS


def record(stream: int) -> Clock:
    return order.record(stream, native.next_tick())


def wait(stream: int, event: Clock) -> None:
    """Makes a stream, or the host, follow an event."""
    order.wait(stream, event)
    if stream == HOST and _copies:
        for copier, tick in list(_copies.items()):
            if tick <= order.last_tick_followed(HOST, copier):
                _copies.pop(copier, None)
        native.set_observes_host(bool(_copies))


last_tick_followed = native.hook(order.last_tick_followed)


@native.hook
def wait_stream(stream: int, other: int) -> None:
    wait(stream, record(other))


@native.hook
def record_event(stream: int) -> RecordedEvent:
    event, cycles = record(stream), _sleeps.get(stream, (0, 0))[1]
    return stream, event[stream], clock(), cycles, tuple(event), tuple(event.values())


@native.hook
def wait_event(stream: int, event: RecordedEvent) -> None:
    wait(stream, _clock_of(event))


@native.hook
def query_event(event: RecordedEvent) -> bool:
    """Work is always done, and a host that has seen so follows it."""
    __tracebackhide__ = True
    stream, tick = event[:2]
    _refuse_if_asleep(stream, tick)
    _queries.append(tick <= last_tick_followed(HOST, stream))
    synchronize_event(event)
    return True


@native.hook
def synchronize_event(event: RecordedEvent) -> None:
    __tracebackhide__ = True
    _host_waits(event[0], _clock_of(event))


@native.hook
def query_stream(stream: int) -> bool:
    __tracebackhide__ = True
    _refuse_if_asleep(stream, native.next_tick())
    _host_waits(stream, record(stream))
    return True


@native.hook
def synchronize_stream(stream: int) -> None:
    """The host waits for a stream, as for `item()`. The sync debug mode reports this one."""
    __tracebackhide__ = True
    message = "called a synchronizing CUDA operation"
    if _DEBUG_MODES[sync_debug_mode] == "error":
        raise RuntimeError(message)
    if _DEBUG_MODES[sync_debug_mode] == "warn":
        warnings.warn(message, stacklevel=3)
    _host_waits(stream, record(stream))


@native.hook
def synchronize_gpu(gpu: int) -> None:
    __tracebackhide__ = True
    for callback in before_host_waits:
        callback(None)
    for stream in _streams_of(gpu):
        wait_stream(HOST, stream)


def finish_all() -> None:
    """Makes the host follow all work so far, so that none of it races with the next test's."""
    for gpu in range(gpus.machine_count):
        for stream in _streams_of(gpu):
            wait_stream(HOST, stream)


def _host_waits(stream: int, event: Clock) -> None:
    __tracebackhide__ = True
    for callback in before_host_waits:
        callback(stream)
    wait(HOST, event)


def set_sync_debug_mode(mode: int) -> None:
    global sync_debug_mode
    if mode not in range(len(_DEBUG_MODES)):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    sync_debug_mode = mode


@native.hook
def async_copy(stream: int) -> None:
    """A copy to or from pinned memory has begun, so the host's accesses can race until it waits."""
    _copies[stream] = native.next_tick()
    native.set_observes_host(True)


def is_copying() -> bool:
    return bool(_copies)


def sleep(cycles: int) -> None:
    """`torch.cuda._sleep`. No time passes, but events around it alone measure it."""
    stream = current(gpus.require_gpu(native.get_gpu()))
    _sleeps[stream] = native.next_tick(), _sleeps.get(stream, (0, 0))[1] + cycles


def _refuse_if_asleep(stream: int, tick: int) -> None:
    __tracebackhide__ = True
    if last_tick_followed(HOST, stream) < _sleeps.get(stream, (0, 0))[0] <= tick:
        unsupported.skip("a test of GPU time: whether a stream is still busy after _sleep()")


@native.hook
def elapsed_time(start: RecordedEvent, end: RecordedEvent) -> float:
    """Milliseconds by the host's clock, or those of a sleep that lies alone between the events.

    torch has just queried both (c10/core/impl/InlineEvent.h). On a GPU, only a wait before that
    makes sure of the answer.
    """
    __tracebackhide__ = True
    if not all(_queries):
        raise RuntimeError("Both events must be completed before calculating elapsed time.")
    (stream, tick, seconds, cycles), (end_stream, end_tick, end_seconds, end_cycles) = (
        start[:4],
        end[:4],
    )
    if all(slept_at < tick for slept_at, _ in _sleeps.values()):
        return (end_seconds - seconds) * 1000
    if stream != end_stream or end_tick - tick != 2:
        unsupported.skip("a test of GPU time: how long work takes beside _sleep()")
    return (end_cycles - cycles) / gpus.CYCLES_PER_MS
