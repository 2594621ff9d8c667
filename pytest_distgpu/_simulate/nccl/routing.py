"""The CUDA kernels of the c10d operators, which send each call to NCCL or on to gloo."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import graphs, native, order, unsupported
from . import collectives, groups, handles
from .collectives import Job
from .communicator import Communicator, in_thread

_c10d: Any = torch._C._distributed_c10d
_CUDA = torch.device("cuda")
_ON_GPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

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
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CUDA"
        ):
            yield name, _Kernel(name.removeprefix("c10d::"))


def all_reduce_sparse(tensors: list[torch.Tensor], boxed_group: Any, *options: Any) -> Any:
    """The SparseCUDA kernel of `allreduce_`. Only gloo has one, which works on the host."""
    __tracebackhide__ = True
    if groups.has_nccl(_c10d.ProcessGroup.unbox(boxed_group)):
        # allreduce_sparse() in ProcessGroupNCCL.cpp
        raise RuntimeError(
            "NCCL does not support all_reduce with sparse tensors. "
            "Please use dense tensors instead."
        )
    on_host = [tensor.cpu() for tensor in tensors]
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
    _, work = torch.ops.c10d.allreduce_.default.redispatch(on_cpu, on_host, boxed_group, *options)
    _c10d.Work.unbox(work).wait()
    future: Any = torch._C.Future([])
    future.set_result([each.copy_(total) for each, total in zip(tensors, on_host, strict=True)])
    return tensors, _c10d._create_work_from_future(future).boxed()


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_mapped(function, each) for each in value]
    return function(value) if isinstance(value, torch.Tensor) else value


class _Kernel:
    """The CUDA kernel of one c10d operator."""

    def __init__(self, name: str) -> None:
        operator = getattr(torch.ops.c10d, name).default
        self._name = name
        self._defaults = {each.name: each.default_value for each in operator._schema.arguments}
        self._returns_tensors = len(operator._schema.returns) > 1
        self._plain: Any = torch.library.get_kernel(operator, "CUDA")  # it asks the group's backend

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        named = {**self._defaults, **dict(zip(self._defaults, args, strict=False))}
        group = _c10d.ProcessGroup.unbox(named["process_group"])
        backend = group._get_backend(_CUDA)  # raises if there is none
        if not isinstance(getattr(backend, "wrapped_pg", backend), _c10d.ProcessGroupGloo):
            return self._plain.call_boxed(_ON_GPU, *args)  # such as torch's fake backend
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            handle = self._start(group, named).boxed()
        return (args[0], handle) if self._returns_tensors else handle

    def _start(self, group: Any, named: dict[str, Any]) -> Any:
        """Starts a call, and returns its handle."""
        __tracebackhide__ = True
        name, values = self._name, list(named.values())
        tensors = _tensors_in(values)
        if not all(tensor.is_cuda and tensor.layout == torch.strided for tensor in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        if len({tensor.get_device() for tensor in tensors}) > 1:
            raise ValueError("Expected list of tensors on the same device")
        if name not in _OPERATORS:
            unsupported.skip(f"NCCL's {name.strip('_')}")
        gpu, communicator = tensors[0].get_device(), groups.communicator(group)
        if capture := graphs.capture_of(order.current(gpu)):
            held = {key: _mapped(graphs.held, value) for key, value in named.items()}
            capture.add(order.current(gpu), functools.partial(self._replay, group, held))
            return handles.finished()

        title, prepare = _OPERATORS[name]
        peer = None if prepare else named["dst" if name == "send" else "src"]
        on_host = {key: _mapped(native.host_alias, value) for key, value in named.items()}
        if groups.has_nccl(group):
            job, verify = _on_nccl(communicator, name, on_host, gpu, peer)
        else:
            job, verify = self._on_gloo(on_host), None

        is_async = named.get("async_op", True)
        stream = order.current(gpu)
        if is_async:  # else it runs on the current stream: collective() in ProcessGroupNCCL.cpp
            own = communicator.stream(gpu, peer if communicator.batch is None else None)
            order.wait_stream(own, stream)
            stream = own
        outputs = [] if name == "send" else _tensors_in(values[0])
        written = len(outputs)
        if name in ("broadcast_", "reduce_") and (named["root_rank"] == group.rank()) == (
            name != "reduce_"
        ):
            written = 0
        for index, tensor in enumerate(tensors):
            native.touch(tensor, index < written, stream, title)

        call = handles.Call(stream, not prepare, name == "barrier")
        handle = call.open(outputs or tensors) if is_async else handles.finished()
        profiled = torch._C._autograd._profiler_enabled()
        if profiled and groups.has_nccl(group):
            if peer is not None:
                title += f" {group.rank()}{'->' if name == 'send' else '<-'}{peer}"
            inputs = tensors[len(outputs) :] or tensors
            event = torch._C._autograd._record_function_with_args_enter(f"nccl:{title}", *inputs)
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, call.gate)

        run = functools.partial(call.run, job, verify)
        blocks = prepare and (verify or not is_async)  # NCCL's first call waits for the peers
        if not prepare:
            in_thread(run)
        elif blocks and communicator.is_idle and not profiled:  # a profile must not show gloo's
            run()
        else:
            communicator.enqueue(run)
        if not is_async:
            call.wait()
        elif blocks:
            call.finish()
        if communicator.batch is not None:
            communicator.batch.append(handle)
        return handle

    def _replay(self, group: Any, named: dict[str, Any]) -> None:
        __tracebackhide__ = True
        self._start(group, named).wait()

    def _on_gloo(self, on_host: dict[str, Any]) -> Job:
        __tracebackhide__ = True
        if self._name in ("send", "recv_"):
            raise RuntimeError("gloo cannot send or receive a CUDA tensor: Bad address")
        result = self._plain.call_boxed(_ON_GPU, *on_host.values())
        return _c10d.Work.unbox(result[-1] if self._returns_tensors else result).wait  # type: ignore[no-any-return]


def _on_nccl(
    communicator: Communicator, name: str, on_host: dict[str, Any], gpu: int, peer: int | None
) -> tuple[Job, Job | None]:
    """What carries a call out, and what afterwards checks that no two ranks share a GPU."""
    __tracebackhide__ = True
    title, prepare = _OPERATORS[name]
    if peer is not None:
        row = collectives.message(on_host["tensors"][0])
        verify = communicator.claim(gpu, [peer])
        return communicator.post(title, row, peer), verify
    assert prepare
    job = prepare(communicator.gloo, **on_host)
    if name == "barrier":  # torch picks a barrier's GPU by the rank
        return job, None
    return job, communicator.claim(gpu, range(communicator.gloo.size()))
