"""Follows every operator: checks the devices of its operands, and places its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._check import buffers
from .._check.races import HOST
from . import accesses, batch_norm, generators, gpus, memory, streams, unsupported
from .gpus import CPU, CPU_DEVICE, thread
from .memory import Memory, tensors_in
from .nccl import handles, routing

_NO_OVERRIDE = torch._C._disabled_torch_dispatch_impl
_BELOW_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
_CPU_KERNELS = (
    *(f"{layout}CPU" for layout in ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor")),
    *(f"Composite{kind}" for kind in ("ExplicitAutograd", "ImplicitAutograd")),
    "CompositeExplicitAutogradNonFunctional",
)
_TRANSFERS = ("copy_", "_to_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_MAY_BE_ON_CPU = ("lengths", "batch_sizes", "input_lengths", "target_lengths", "scalars")
_IGNORED = ("set_", "is_same_size", "_has_same_storage_numel", "is_set_to", "_unsafe_view")
_MOVE_NO_DATA = ("empty", "new_empty", "resize_", "unsafe_split")


@dataclass(frozen=True)
class _Argument:
    position: int
    name: str
    written: bool
    read: bool
    may_be_on_cpu: bool


class _Operator:
    """What an operator's schema says, read once."""

    def __init__(self, overload: Any) -> None:
        schema, tags = overload._schema, overload.tags
        namespace, name = schema.name.split("::")
        self.overload, self.name = overload, name
        self.kernel = batch_norm.KERNELS.get(schema.name, overload._op)
        self.ignored = (
            overload.is_view
            or name in _IGNORED
            or namespace in ("prim", "profiler")
            or (torch.Tag.inplace_view in tags and not name.startswith("resize"))
        )
        self.is_collective = namespace == "c10d"
        self.is_opaque = namespace != "aten"  # it may call other operators that we must see
        kernels = _cpu_kernels(overload.name())
        self.has_kernel = bool(kernels) or schema.name in batch_norm.KERNELS
        self.is_composite = "CompositeImplicitAutograd" in kernels and "CPU" not in kernels
        self.is_foreach = name.startswith("_foreach_")
        self.is_transfer = name in _TRANSFERS
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.moves_data = not name.startswith(_MOVE_NO_DATA)
        self.syncs = torch.Tag.data_dependent_output in tags or (
            torch.Tag.dynamic_output_shape in tags and name not in _INDEXING
        )
        self.may_resize = name == "resize_" or any(each.is_out for each in schema.arguments)
        self.indexes = name in _INDEXING
        # zeros_like() and new_zeros() read only the shape.
        reads = not (name.endswith("_like") or name.startswith("new_"))
        self.arguments = [
            _Argument(
                position,
                argument.name,
                bool(argument.alias_info and argument.alias_info.is_write),
                reads,
                argument.name in _MAY_BE_ON_CPU or (self.indexes and argument.name == "indices"),
            )
            for position, argument in enumerate(schema.arguments)
            if "Tensor" in str(argument.type)
        ]
        names = [argument.name for argument in schema.arguments]
        self.generator_at = names.index("generator") if "generator" in names else len(names)


def _cpu_kernels(name: str) -> list[str]:
    if not torch._C._dispatch_has_kernel(name):
        return ["CPU"]  # one of TorchScript's own
    return [
        key for key in _CPU_KERNELS if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    ]


# A tensor, its tag, its argument, and its index if the argument is a list.
_Operand = tuple[torch.Tensor, "Memory | None", _Argument, "int | None"]
_operators: dict[int, _Operator] = {}


class OperatorMode(TorchDispatchMode):
    """Sits at the bottom of each thread's stack of dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper would import dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        subclassed = types and any(kind.__torch_dispatch__ is not _NO_OVERRIDE for kind in types)
        if torch._C._len_torch_dispatch_stack() and (subclassed or is_faking()):
            return func(*args, **kwargs)
        if subclassed:
            return NotImplemented  # the subclass comes back with plain tensors
        operator = _operators.get(id(func)) or _operators.setdefault(id(func), _Operator(func))
        with torch._C.DisableTorchFunction():
            if operator.is_composite:
                return self._decompose(operator, args, kwargs)
            if buffers.in_flight:
                buffers.see(func, args, kwargs)
            if operator.ignored:
                return operator.kernel(*args, **kwargs)
            if operator.is_collective:
                return routing.dispatch(operator.overload, args)
            if operator.is_opaque:
                return self._open(operator, args, kwargs)
            return _run(operator, args, kwargs)

    def _decompose(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under inference_mode(), operators such as reshape() and to() arrive whole."""
        __tracebackhide__ = True
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            return operator.overload._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _open(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a functional collective or a custom operator, and follows those that it calls."""
        __tracebackhide__ = True
        operands = _operands(operator, args, kwargs)
        place = max((tag.place for _, tag, _, _ in operands if tag), default=CPU)
        if place == CPU or torch._C._len_torch_dispatch_stack():
            result = operator.kernel(*args, **kwargs)
        else:
            _require_kernel(operator)
            keys = torch._C._dispatch_keys(operands[0][0]) & _BELOW_MODES
            outer, thread.arguments = thread.arguments, args
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                result = operator.overload.redispatch(keys, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
                thread.arguments = outer
        if place != CPU:
            for tensor in tensors_in(result):
                if tag := memory.tag(tensor, place):
                    tag.firm = True
            if operator.name == "wait_tensor":
                handles.after_any_wait()
        return result


def is_faking() -> bool:
    """Fake tensors hold no data, and have a way of their own to be on a GPU."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _run(operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    operands = _operands(operator, args, kwargs)
    if operator.is_foreach and len({tag and tag.place for _, tag, _, _ in operands}) > 1:
        return _run_on_several_devices(operator, operands, args, kwargs)
    place, firm = _common_place(operator, operands) if operands else _guess()
    source = place
    if (device := kwargs.get("device")) is not None:
        asked = thread.asked if device == CPU_DEVICE else gpus.place_of(device)
        if asked is not None:
            place, firm, kwargs = asked, True, {**kwargs, "device": CPU_DEVICE}
        elif device != CPU_DEVICE:
            return operator.kernel(*args, **kwargs)
    if place != CPU:
        _require_kernel(operator)
    if operator.is_random and firm:
        at = operator.generator_at
        with generators.drawing(place, args[at] if at < len(args) else kwargs.get("generator")):
            result = operator.kernel(*args, **kwargs)
    else:
        result = operator.kernel(*args, **kwargs)
    if operator.is_transfer:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        if operator.name == "_to_copy":
            pinned = non_blocking and source != CPU
            if place != CPU or pinned or not firm:
                memory.tag(result, place, firm)
        _transfer(operator, operands[-1][0], result, non_blocking)
    else:
        _finish(operator, operands, result, place, firm)
    return result


def _run_on_several_devices(
    operator: _Operator, operands: list[_Operand], args: Any, kwargs: dict[str, Any]
) -> Any:
    """The tensors of a foreach operator need to agree only with those at the same index."""
    __tracebackhide__ = True
    result = operator.kernel(*args, **kwargs)
    for index in range(len(args[0]) if isinstance(args[0], list) else len(args[1])):
        own = [operand for operand in operands if operand[3] in (index, None)]
        if operator.name == "_foreach_copy_":
            _transfer(operator, own[1][0], own[0][0], len(args) > 2 and args[2])
        else:
            _finish(operator, own, result and result[index], *_common_place(operator, own))
    return result


def _operands(operator: _Operator, args: Any, kwargs: dict[str, Any]) -> list[_Operand]:
    found: list[_Operand] = []
    for argument in operator.arguments:
        at = argument.position
        value = args[at] if at < len(args) else kwargs.get(argument.name)
        if isinstance(value, torch.Tensor):
            found.append((value, memory.of(value), argument, None))
        elif isinstance(value, list):
            found += [
                (each, memory.of(each), argument, index)
                for index, each in enumerate(value)
                if each is not None
            ]
    return found


def _common_place(operator: _Operator, operands: Sequence[_Operand]) -> tuple[int, bool]:
    """Where the operator runs, and whether that is firm. Raises if its operands disagree."""
    __tracebackhide__ = True
    place: int | None = None
    guess: int | None = None
    for tensor, tag, argument, index in operands:
        if tag is not None and not tag.firm:
            guess = tag.place if guess is None else max(guess, tag.place)
            continue
        here = CPU if tag is None else tag.place
        if here == place:
            continue
        if here == CPU:
            listed = index is not None and not operator.is_foreach
            is_number = tensor.dim() == 0 and not argument.written and not listed
            # cat() skips one-dimensional empty tensors.
            if is_number or argument.may_be_on_cpu or (listed and tensor.shape == (0,)):
                continue
        if place is None:
            place = here
        elif not operator.is_transfer and not any(each[0].is_meta for each in operands):
            raise RuntimeError(_mismatch(operator, argument, place, here))
    if place is None:
        return (CPU, True) if guess is None else (guess, False)
    thread.last = place
    return place, True


def _mismatch(operator: _Operator, argument: _Argument, first: int, second: int) -> str:
    if operator.indexes and argument.name == "indices":
        return (
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({gpus.device_at(first)})"
        )
    return (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{gpus.device_at(first)} and {gpus.device_at(second)}! (when checking argument "
        f"{argument.name} of {operator.name})"
    )


def _guess() -> tuple[int, bool]:
    """The place of a tensor that is made from nothing, with no device that Python named."""
    if thread.arguments is not None:
        places = [memory.place(tensor) for tensor in tensors_in(thread.arguments)]
        return (max(places), False) if places else (CPU, True)
    in_backward = torch._C._current_graph_task_id() != -1
    return (thread.last if in_backward else CPU), False


def _require_kernel(operator: _Operator) -> None:
    __tracebackhide__ = True
    if not operator.has_kernel:
        unsupported.skip(f"the CUDA-only kernel {operator.overload.name()}")


def _finish(
    operator: _Operator, operands: Sequence[_Operand], result: Any, place: int, firm: bool
) -> None:
    """Tags the results, and gives the reads and writes to the current stream."""
    __tracebackhide__ = True
    stream = HOST if place == CPU else streams.current(place).name
    watched = firm and operator.moves_data
    for tensor, tag, argument, _ in operands:
        if tag and argument.written and (operator.may_resize or not tag.firm):
            tag = _after_write(tensor, tag, place, firm)
        if tag and watched and argument.read:
            own = HOST if tag.place == CPU else stream
            accesses.record(own, tensor, tag, argument.written, operator.name)
    if place != CPU or not firm:
        results = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
        if operator.name == "_pack_padded_sequence":
            results = results[:1]  # its batch sizes stay on the CPU
        for tensor in results:
            tag = None if tensor.is_meta else memory.tag(tensor, place, firm)
            if tag and watched and tag.recent is None:
                accesses.record_new(stream, tag, operator.name)
    if place == CPU or not watched:
        return
    new = stream not in streams.differentiated and torch.is_grad_enabled()
    if new and any(operand[0].requires_grad for operand in operands):
        streams.differentiated.add(str(stream))
    if operator.syncs or (operator.indexes and _needs_the_host(operands)):
        streams.current(place).synchronize()


def _after_write(tensor: torch.Tensor, tag: Memory, place: int, firm: bool) -> Memory | None:
    """A write can grow a storage, and settles where one is that C++ made."""
    if tensor.layout != torch.strided:
        return tag
    storage: Any = tensor.untyped_storage()
    if firm and not tag.firm and tag.place != place:
        return memory.tag_storage(storage, place, firm=False)
    if storage.nbytes() > tag.size:
        tag.resize(storage.nbytes())
    return tag


def _needs_the_host(operands: Sequence[_Operand]) -> bool:
    """Indexing waits for the count of a mask, and for the copy of an index from the CPU."""
    indexes = [(tensor, tag) for tensor, tag, argument, _ in operands if argument.name == "indices"]
    fills = len(indexes) == 1 and operands[-1][2].name == "values" and operands[-1][1] is None
    return any(tag is None or (tensor.dtype == torch.bool and not fills) for tensor, tag in indexes)


def _transfer(
    operator: _Operator, source: torch.Tensor, target: torch.Tensor, non_blocking: bool
) -> None:
    """Orders a copy as CUDA does."""
    __tracebackhide__ = True
    tags = memory.of(source), memory.of(target)
    if tags == (None, None) or any(tag and not tag.firm for tag in tags):
        return
    places = [CPU if tag is None else tag.place for tag in tags]
    on_gpus = [streams.current(place) for place in places if place != CPU]
    crosses = len(on_gpus) == 1
    if len(set(places) - {CPU}) == 2:
        on_gpus[0].wait_stream(on_gpus[1])
    stream = on_gpus[0].name if on_gpus else HOST
    name = "to" if operator.name == "_to_copy" else operator.name
    for tensor, tag, writes in zip((source, target), tags, (False, True), strict=True):
        if tag is not None:
            accesses.record(stream, tensor, tag, writes, name)
    if len(set(places) - {CPU}) == 2:
        on_gpus[1].wait_stream(on_gpus[0])
    elif crosses and not non_blocking and source.numel():
        on_gpus[0].synchronize()
    elif crosses and tags[1] is None:
        on_gpus[0].query()  # a copy to memory that is not pinned ends before it returns
