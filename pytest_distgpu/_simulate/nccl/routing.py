"""The CUDA kernels of the c10d operators, which send each call to NCCL or on to gloo."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._core.torch_private import redispatcher
from .. import accesses, gpus, memory, streams, unsupported
from ..gpus import CPU
from ..memory import tensors_in
from ..streams import order
from . import collectives, groups, handles
from .collectives import Job
from .communicator import Communicator, in_thread

_Group: Any = torch._C._distributed_c10d.ProcessGroup
_CUDA = torch.device("cuda")
_Key = torch._C.DispatchKey
_ON_GPU = torch._C.DispatchKeySet(_Key.CUDA)

# For each c10d operator: NCCL's name for it in a profile, and what carries it out.
_OPERATORS: dict[str, tuple[str, Callable[..., Job] | None]] = {
    "allreduce_": ("all_reduce", collectives.all_reduce),
    "allreduce_coalesced_": ("allreduce_coalesced", collectives.all_reduce),
    "reduce_": ("reduce", collectives.reduce),
    "broadcast_": ("broadcast", collectives.broadcast),
    "allgather_": ("all_gather", collectives.all_gather),
    "_allgather_base_": ("_all_gather_base", collectives.all_gather_single),
    "allgather_into_tensor_coalesced_": (
        "all_gather_into_tensor_coalesced",
        collectives.all_gather_coalesced,
    ),
    "reduce_scatter_": ("reduce_scatter", collectives.reduce_scatter),
    "_reduce_scatter_base_": ("_reduce_scatter_base", collectives.reduce_scatter_single),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter_tensor_coalesced",
        collectives.reduce_scatter_coalesced,
    ),
    "gather_": ("gather", collectives.gather),
    "gather_into_tensor_": ("gather_into_tensor", collectives.gather_single),
    "scatter_": ("scatter", collectives.scatter),
    "alltoall_": ("all_to_all", collectives.all_to_all),
    "alltoall_base_": ("all_to_all", collectives.all_to_all_single),
    "barrier": ("all_reduce_barrier", collectives.barrier),
    "send": ("send", None),
    "recv_": ("recv", None),
    "allgather_coalesced_": ("all_gather", collectives.refusing("allgather_coalesced")),
    "recv_any_source_": ("recv", collectives.refusing("recvAnysource")),
}


def kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        if namespace == "c10d" and _takes_a_group(operator := getattr(torch.ops.c10d, short)):
            defaults = {
                each.name: each.default_value for each in operator.default._schema.arguments
            }
            yield name, functools.partial(_kernel, operator.default, short, defaults)


def _takes_a_group(operator: Any) -> bool:
    return any(each.name == "process_group" for each in operator.default._schema.arguments)


def dispatch(operator: Any, args: Any) -> Any:
    """Passes a c10d call down, to the kernel for CUDA if it is on a GPU."""
    __tracebackhide__ = True
    boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    tensors = tensors_in(args)
    if boxed is None or operator is torch.ops.c10d.monitored_barrier_.default:
        return operator._op(*args)
    for tensor in tensors:
        tag = memory.of(tensor)
        guessed_cpu = tag and not tag.firm and tag.place == CPU
        if guessed_cpu and _Group.unbox(boxed)._device_types == [_CUDA]:
            memory.tag_storage(tensor.untyped_storage(), gpus.current(), firm=False)
    if all(memory.place(tensor) == CPU for tensor in tensors):
        return operator._op(*args)
    checked = operator.has_kernel_for_dispatch_key(_Key.BackendSelect)
    keys = _ON_GPU.add(_Key.BackendSelect) if checked else _ON_GPU
    return redispatcher(operator)(keys, *args)


def _kernel(operator: Any, name: str, defaults: dict[str, Any], *args: Any) -> Any:
    __tracebackhide__ = True
    tensors = tensors_in(args)
    tags = [memory.of(tensor) for tensor in tensors]
    place = max(tag.place for tag in tags if tag)
    named = {**defaults, **dict(zip(defaults, args, strict=False))}
    group = _Group.unbox(named.pop("process_group"))
    group._get_backend(_CUDA)  # raises if there is none
    firm = {tag.place if tag else CPU for tag in tags if tag is None or tag.firm}
    if len(firm) > 1:
        mixed = "Expected list of tensors on the same device"
        raise ValueError("Tensors must be CUDA and dense" if CPU in firm else mixed)
    outputs = [] if name == "send" else tensors_in(args[0])
    _record(name, named, group.rank(), tensors, len(outputs), place)
    if not groups.has_nccl(group):
        if name in ("send", "recv_") and group._get_backend_name() == "gloo":
            raise RuntimeError("gloo cannot send or receive a CUDA tensor: Bad address")
        return redispatcher(operator)(torch._C.DispatchKeySet(_Key.CPU), *args)
    if name not in _OPERATORS:
        unsupported.skip(f"NCCL's {name.strip('_')}")
    claims = bool(firm) and name != "barrier"  # torch picks a barrier's GPU by the rank
    with torch._C._DisableTorchDispatch():
        handle = _start(groups.communicator(group), name, named, tensors, outputs, place, claims)
    return handle.boxed() if len(operator._schema.returns) == 1 else (args[0], handle.boxed())


def _record(
    name: str, named: dict[str, Any], rank: int, tensors: list[Any], outputs: int, place: int
) -> None:
    """Gives a call's reads and writes to the current stream, which the call's own follows."""
    __tracebackhide__ = True
    if name in ("broadcast_", "reduce_") and (named["root_rank"] == rank) == (name != "reduce_"):
        outputs = 0
    stream = streams.current(place).name
    site = accesses.Site(_OPERATORS.get(name, (name,))[0])
    for index, tensor in enumerate(tensors):
        if tag := memory.of(tensor):
            accesses.record(stream, tensor, tag, index < outputs, site)
    order.wait(handles.ANY_GROUP, order.record(stream))


def _start(
    communicator: Communicator,
    name: str,
    named: dict[str, Any],
    tensors: list[torch.Tensor],
    outputs: list[torch.Tensor],
    place: int,
    claims: bool,
) -> Any:
    """Starts a call on NCCL, and returns its handle."""
    __tracebackhide__ = True
    title, prepare = _OPERATORS[name]
    gloo, is_async = communicator.gloo, named.get("async_op", True)
    if prepare:
        job = prepare(gloo, **named)
        verify = communicator.claim(place, range(gloo.size())) if claims else None
    else:
        peer, row = named["dst" if title == "send" else "src"], collectives.message(tensors[0])
        verify = communicator.claim(place, [peer]) if claims else None
        job = communicator.post(title, row, peer)
        title += f" {gloo.rank()}{'->' if title == 'send' else '<-'}{peer}"

    # NCCL runs a group's calls in order, whatever streams they come from.
    order.wait(communicator.name, order.record(streams.current(place).name))
    call = handles.Call(order.record(communicator.name), not prepare, name == "barrier")
    handle = call.open(outputs if is_async else [])
    if profiled := torch._C._autograd._profiler_enabled():
        inputs = tensors[len(outputs) :] or tensors
        event = torch._C._autograd._record_function_with_args_enter(f"nccl:{title}", *inputs)
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, call.gate)

    run = functools.partial(call.run, job, verify)
    blocks = prepare and (verify or not is_async)  # NCCL's first call waits for the peers
    if not prepare:
        in_thread(run)
    elif blocks and communicator.is_idle and not profiled:  # a profile must not show gloo's calls
        run()
    else:
        communicator.enqueue(run)
    if blocks:
        call.finish()
    if communicator.batch is not None:
        communicator.batch.append(handle)
    return handle
