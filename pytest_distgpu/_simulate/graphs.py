"""CUDA graphs. A capture records operators and runs none; a replay runs them on the same memory.

A capture is a stream of the order too, which its first stream waits for. So a stream has joined a
capture exactly when it follows that one, as by an event.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map

from . import memory, native, operators, order, unsupported
from .calls import OperatorCall

_pools = itertools.count(1)
_capture_ids = itertools.count(-2, -1)  # no real stream has these keys
_captures: list[Capture] = []


class Capture:
    """The work that has been recorded since `capture_begin`."""

    def __init__(self, origin: int) -> None:
        self.origin = origin
        self.nodes: list[Callable[[], object]] = []
        self.invalidated = False
        self._id = next(_capture_ids)
        self._last_ticks: dict[int, int] = {}  # of each stream's recorded work
        order.wait(origin, {self._id: 1})

    def has(self, stream: int) -> bool:
        return order.last_tick_followed(stream, self._id) > 0

    def add(self, stream: int, node: Callable[[], object]) -> None:
        self.nodes.append(node)
        self._last_ticks[stream] = native.next_tick()

    def is_joined(self) -> bool:
        return all(
            stream == self.origin or tick <= order.last_tick_followed(self.origin, stream)
            for stream, tick in self._last_ticks.items()
        )

    def refuse(self) -> NoReturn:
        __tracebackhide__ = True
        self.invalidated = True
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")


def capture_of(stream: int) -> Capture | None:
    return next((capture for capture in _captures if capture.has(stream)), None)


@native.hook
def is_capturing(stream: int) -> bool:
    return capture_of(stream) is not None


def is_current_stream_capturing() -> bool:
    return is_capturing(order.current(native.get_gpu()))


def refuse_waiting(stream: int | None) -> None:
    """The host cannot wait for work that is only being recorded."""
    __tracebackhide__ = True
    for capture in _captures:
        if stream is None or capture.has(stream):
            capture.refuse()


def new_pool() -> tuple[int, int]:
    return 0, next(_pools)


class CUDAGraph:
    """`torch.cuda.CUDAGraph`. Each graph keeps its memory to itself, whatever its pool."""

    raw_cuda_graph = raw_cuda_graph_exec = debug_dump = get_graph_data = unsupported.skipping(
        "the driver's own view of a CUDA graph"
    )

    def __init__(self, keep_graph: bool = False) -> None:
        self._capture: Capture | None = None
        self._nodes: list[Callable[[], object]] | None = None
        self._pool = new_pool()

    def capture_begin(self, pool: tuple[int, int] | None = None, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        stream = torch.cuda.current_stream()
        if self._nodes is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        if not stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or self._pool
        self._capture = Capture(order.current(stream.device_index))
        _captures.append(self._capture)
        native.set_capturing(True)

    def capture_end(self) -> None:
        __tracebackhide__ = True
        capture = self._capture
        if capture is None or capture.origin != order.current(native.get_gpu()):
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._capture = None
        _captures.remove(capture)
        native.set_capturing(bool(_captures))
        if capture.invalidated:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        if not capture.is_joined():
            raise torch.AcceleratorError("CUDA error: capturing stream has unjoined work")
        if not capture.nodes:  # capture_end() in ATen/cuda/CUDAGraph.cpp
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )
        self._nodes = capture.nodes

    def replay(self) -> None:
        __tracebackhide__ = True
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with (
            torch.inference_mode(),
            torch._C._DisableAutocast(),
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
        ):
            for node in self._nodes:
                node()

    def reset(self) -> None:
        self._nodes = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def _do_nothing(self, *args: Any) -> None:
        """A replay draws from generators as any operator does, and needs no preparation."""

    register_generator_state = instantiate = enable_debug_mode = _do_nothing


class AcceleratorGraph(CUDAGraph):
    """`torch.accelerator.Graph`, which captures on the current stream."""

    def __init__(self, keep_graph: bool = False, *, pool: Any = None, **mode: str) -> None:
        super().__init__(keep_graph)
        self._pool = pool or self._pool

    def __enter__(self) -> None:
        __tracebackhide__ = True
        torch.accelerator.synchronize()
        self.capture_begin()

    def __exit__(self, *error: object) -> None:
        __tracebackhide__ = True
        self.capture_end()


def held(value: Any) -> Any:
    """An argument as a graph keeps it: memory by its address, and a CPU number by its value."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda:
        return native.hold(value)
    return value.detach() if value.is_pinned() else value.detach().clone()


@native.hook
def capture(name: str, *values: Any) -> tuple[Any, ...] | None:
    """Records an operator if its stream is capturing, and returns results that hold no values."""
    __tracebackhide__ = True
    call = OperatorCall(name, values)
    gpus = [tensor.get_device() for _, tensor in call.tensors() if tensor.is_cuda]
    stream = order.current(gpus[0] if gpus else native.get_gpu())
    capturing = capture_of(stream)
    if capturing is None:
        return None
    if name == "aten::copy_":
        _check_copy(call, capturing)
        results: tuple[Any, ...] = (call["self"],)
    elif operators.syncs(call):
        capturing.refuse()
    else:
        with memory.uncounted():  # a graph keeps each result, where CUDA would reuse its memory
            results = _placeholders(call)
    if "generator" in call.arguments:  # a replay draws from the state that it has now
        default = torch.cuda.default_generators[order.id_and_gpu(stream)[1]]
        call.arguments["generator"] = (call["generator"] or default).graphsafe_get_state()
    arguments = tree_map(held, list(call.arguments.values()))
    call.arguments = dict(zip(call.arguments, arguments, strict=True))
    is_new = [each.alias_info is None for each in call.operator._schema.returns]
    targets = tree_map(held, list(itertools.compress(results, is_new)))
    capturing.add(stream, functools.partial(_replay, call, is_new, targets))
    return results


def _check_copy(call: OperatorCall, capturing: Capture) -> None:
    __tracebackhide__ = True
    for tensor in call["self"], call["src"]:
        if tensor.is_cpu and not tensor.is_pinned():
            raise RuntimeError(
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
                "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
                "pin_memory=True."
            )
        if tensor.is_cpu and not call["non_blocking"]:
            capturing.refuse()


def _placeholders(call: OperatorCall) -> tuple[Any, ...]:
    """The results of an operator, with the shapes that its meta kernel gives."""
    __tracebackhide__ = True
    stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []

    def to_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            meta = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            stand_ins.append((meta, value))
            return meta
        if isinstance(value, torch.device):
            return torch.device("meta")
        return None if isinstance(value, torch.Generator) else value

    def to_gpu(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        for meta, given in stand_ins:
            if meta is value:
                return given if given.shape == meta.shape else given.resize_(meta.shape)
        result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
        storage: Any = native.host_alias(result).untyped_storage()
        storage.fill_(0)
        return result

    try:
        results = call.run(call.operator, tree_map(to_meta, list(call.arguments.values())))
    except NotImplementedError:
        unsupported.skip(f"{call.operator.name()} in a CUDA graph, since it has no meta kernel")
    return tree_map(to_gpu, results)  # type: ignore[no-any-return]


def _replay(call: OperatorCall, is_new: list[bool], targets: list[Any]) -> None:
    __tracebackhide__ = True
    results = list(itertools.compress(call.run(call.operator), is_new))
    for target, result in zip(tree_leaves(targets), tree_leaves(results), strict=True):
        if isinstance(target, torch.Tensor) and isinstance(result, torch.Tensor):
            # A CPU kernel may shape what it saves for backward otherwise than the meta kernel.
            target.resize_(result.shape).copy_(result)
