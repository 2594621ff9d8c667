"""The CUDA kernels of the c10d operators, which send each call to NCCL or on to gloo.

What a call means, what NCCL refuses and which stream it gets all come from the model in `_check/`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._check import handles, nccl_rules, nccl_streams
from ..._check.c10d_private import has_nccl
from ..._check.operators import OPERATORS, Arguments, positions
from ..._core import torch_private
from .. import graphs, native, order, unsupported
from . import collectives, groups, transfers
from .collectives import Job
from .communicator import Communicator, in_thread
from .transfers import Transfer

_c10d: Any = torch._C._distributed_c10d
_CUDA = torch.device("cuda")
_ON_GPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_ACCEPTED = 4096  # kinds of call that are remembered for each group


def kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    for name, (operator, names) in torch_private.collective_ops().items():
        if "process_group" in names and operator.has_kernel_for_dispatch_key("CUDA"):
            yield name, _Kernel(name, names)


def all_reduce_sparse(tensors: list[torch.Tensor], boxed_group: Any, *options: Any) -> Any:
    """The SparseCUDA kernel of `allreduce_`. Only gloo has one, which works on the host."""
    __tracebackhide__ = True
    group = _c10d.ProcessGroup.unbox(boxed_group)
    if has_nccl(group):
        _refuse_as_nccl(Arguments(OPERATORS["allreduce_"], {}, [tensors], group), False)
    on_host = [tensor.cpu() for tensor in tensors]
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
    _, work = torch.ops.c10d.allreduce_.default.redispatch(on_cpu, on_host, boxed_group, *options)
    _c10d.Work.unbox(work).wait()
    totals = [each.copy_(total) for each, total in zip(tensors, on_host, strict=True)]
    return tensors, transfers.with_result(totals).boxed()


def _refuse_as_nccl(call: Arguments, batched: bool) -> None:
    __tracebackhide__ = True
    accepted = groups.communicator(call.group).accepted
    key = call.key(), batched
    if key in accepted:
        return
    breach = nccl_rules.first_breach(call, batched=batched)
    if breach and breach.rule.error:
        raise breach.exception()
    if len(accepted) == _ACCEPTED:
        accepted.clear()
    accepted.add(key)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    __tracebackhide__ = True
    return native.host_alias(tensor) if tensor.is_cuda else tensor


class _Kernel:
    """The CUDA kernel of one c10d operator."""

    def __init__(self, name: str, names: list[str]) -> None:
        operator = getattr(torch.ops.c10d, name).default
        self._name, self._positions = name, positions(names)
        self._returns_tensors = len(operator._schema.returns) > 1
        self._plain: Any = torch.library.get_kernel(operator, "CUDA")  # it asks the group's backend

    def __call__(self, *values: Any) -> Any:
        __tracebackhide__ = True
        group = _c10d.ProcessGroup.unbox(values[self._positions["process_group"]])
        backend = group._get_backend(_CUDA)  # raises if there is none
        if not isinstance(getattr(backend, "wrapped_pg", backend), _c10d.ProcessGroupGloo):
            return self._plain.call_boxed(_ON_GPU, *values)  # such as torch's fake backend
        if self._name not in OPERATORS:
            unsupported.skip(f"NCCL's {self._name.strip('_')}")
        call = Arguments(OPERATORS[self._name], self._positions, values, group)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            handle = self._call(call, handles.current_batch()).boxed()
        return (values[0], handle) if self._returns_tensors else handle

    def _call(self, call: Arguments, batch: object | None) -> Any:
        """Returns the handle."""
        __tracebackhide__ = True
        if has_nccl(call.group):
            _refuse_as_nccl(call, batch is not None)
        elif call.operator.name in ("send", "recv"):
            raise RuntimeError("gloo cannot send or receive a CUDA tensor: Bad address")
        gpu = max(tensor.get_device() for tensor in (*call.tensors(0), *call.second))
        if capture := graphs.capture_of(order.current(gpu)):
            replay = functools.partial(self._replay, call.mapped(graphs.held), gpu, batch)
            capture.add(order.current(gpu), replay)
            return transfers.finished()
        transfer, handle = self._start(call, gpu, batch)
        if call.get("async_op", True):
            handles.is_carried_by(transfer)
        else:
            transfer.wait()
        return handle

    def _replay(self, call: Arguments, gpu: int, batch: object | None) -> None:
        __tracebackhide__ = True
        self._start(call, gpu, batch)[0].hold_up_stream()

    def _start(self, call: Arguments, gpu: int, batch: object | None) -> tuple[Transfer, Any]:
        __tracebackhide__ = True
        communicator, on_nccl = groups.communicator(call.group), has_nccl(call.group)
        op, is_async = call.operator.name, call.get("async_op", True)
        is_message = call.peer is not None
        on_host = call.mapped(_on_host)

        def touch(stream: int, tensor: torch.Tensor, writes: bool) -> None:
            __tracebackhide__ = True
            native.touch(tensor, writes, stream, op)

        how = nccl_streams.Launch(not is_async, batch is not None, on_nccl)
        stream, end = communicator.streams(gpu).launch(call, how, touch)
        lane = communicator if on_nccl and not is_message else batch
        transfer = Transfer(on_host, stream, end, object() if lane is None else lane)
        transfer.finish_those_before(on_host.written_and_read()[1])
        if on_nccl:
            job, verify = _on_nccl(communicator, on_host, gpu)
        else:
            job, verify = self._on_gloo(on_host), None

        handle = transfer.open(call.tensors(0) or call.second) if is_async else transfers.finished()
        profiled = on_nccl and torch._C._autograd._profiler_enabled()
        if profiled:
            _profile(call)
        transfer.begin()
        run = functools.partial(transfer.run, job, verify)
        connects = verify is not None and not is_message  # NCCL's first call waits for the peers
        blocks = connects or (not is_async and transfer.blocks_host())
        if is_message:
            in_thread(run)
        elif blocks and communicator.is_idle and not profiled:  # a profile must not show gloo's
            run()
        else:
            communicator.enqueue(run)
        if connects:
            transfer.finish()
        return transfer, handle

    def _on_gloo(self, on_host: Arguments) -> Job:
        __tracebackhide__ = True
        result = self._plain.call_boxed(_ON_GPU, *on_host.values)
        wait: Job = _c10d.Work.unbox(result[-1] if self._returns_tensors else result).wait
        return wait


def _on_nccl(communicator: Communicator, on_host: Arguments, gpu: int) -> tuple[Job, Job | None]:
    """What carries a call out, and what afterwards checks that no two ranks share a GPU."""
    __tracebackhide__ = True
    op, peer = on_host.operator.name, on_host.peer
    if peer is not None:
        verify = communicator.claim(gpu, [peer])
        return communicator.post(op, collectives.as_bytes(on_host.first[0]), peer), verify
    job = collectives.JOBS[op](communicator.gloo, on_host)
    if op == "barrier":  # torch picks a barrier's GPU by the rank
        return job, None
    return job, communicator.claim(gpu, range(communicator.gloo.size()))


def _profile(call: Arguments) -> None:
    """Adds a call's event to the profile. It ends in another thread, which marks it as async.

    It ends at once, as NCCL's does. One that ended after the profile would write to freed memory.
    """
    title = f"nccl:{call.operator.title}"
    if call.peer is not None:
        arrow = "->" if call.operator.name == "send" else "<-"
        title += f" {call.group.rank()}{arrow}{call.peer}"
    inputs = call.second or call.tensors(0)
    event = torch._C._autograd._record_function_with_args_enter(title, *inputs)
    ended: Any = torch._C.Future([])
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    ender = threading.Thread(target=ended.set_result, args=(None,))
    ender.start()
    ender.join()
