"""Every private torch name that the harness leans on. torch is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_GPU_COUNTERS = ("_device_count_nvml", "_device_count_amdsmi")
SUITE_MODULE = "torch.testing._internal.common_distributed"

# torch functions that wait for a collective inside C++, where we cannot see `Work.wait`.
_NATIVE_WAITS = {
    "torch.autograd.graph": {"_engine_run_backward"},
    "torch.distributed.utils": {
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
    },
    "torch.nn.parallel.distributed": {
        "_distributed_broadcast_coalesced",
        "_pre_forward",
        "_match_unused_params_allreduce",
    },
}


def _c10d() -> Any:
    import torch.distributed.distributed_c10d as c10d

    return c10d


@contextlib.contextmanager
def gpus_counted_as(count: int) -> Iterator[None]:
    """Answers `torch.cuda.is_available()` and `device_count()` without the driver or NVML.

    Either would spoil this process for forks. `PYTORCH_NVML_BASED_CUDA_CHECK` must be set.
    """
    cuda = vars(sys.modules["torch.cuda"]) if "torch.cuda" in sys.modules else {}
    plain = {name: cuda[name] for name in _GPU_COUNTERS if name in cuda}
    cuda.update(dict.fromkeys(plain, lambda: count))
    try:
        yield
    finally:
        cuda.update(plain)


def forget_gpu_count() -> None:
    import torch

    if hasattr(torch.cuda.device_count, "cache_clear"):
        torch.cuda.device_count.cache_clear()


def open_groups() -> list[Any]:
    return list(_c10d()._world.pg_map)


def renew_world(prefix: str) -> None:
    """Gives the default group an empty part of its store, and names new groups from "1" again."""
    import torch.distributed

    dist: Any = torch.distributed
    world, group = _c10d()._world, dist.group.WORLD
    backend, store = world.pg_map[group]
    world.pg_map[group] = backend, dist.PrefixStore(prefix, store.underlying_store)
    world.group_count = 1


def watch_groups(
    added: Callable[[Any, dict[int, int]], None], removed: Callable[[Any], None]
) -> None:
    """Reports each group as torch registers it, with its map of global ranks to its own.

    Code that registers a group by hand links the rank to outside processes, such as an inference
    server. Its map does not hold our ranks, so it is not reported.
    """

    class Registry(dict[Any, dict[int, int]]):
        def __setitem__(self, group: Any, ranks: dict[int, int]) -> None:
            super().__setitem__(group, ranks)
            if sys._getframe(1).f_globals is vars(_c10d()):
                added(group, ranks)

        def __delitem__(self, group: Any) -> None:
            super().__delitem__(group)
            removed(group)

        def clear(self) -> None:
            for group in list(self):
                del self[group]

    _c10d()._pg_group_ranks = Registry(_c10d()._pg_group_ranks)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    plain = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner)[name] is value:
            setattr(owner, name, plain)


@contextlib.contextmanager
def instead_of_opening_groups(refuse: Callable[[], object]) -> Iterator[None]:
    """Calls `refuse`, which must raise, where code would begin to wait for peers.

    A module that imports or wraps one of these functions in the block keeps our stand-in. So after
    the block, that calls torch's own.
    """
    refusals = [refuse]

    def guarded(owner: Any, name: str) -> contextlib.AbstractContextManager[None]:
        plain = vars(owner)[name]

        @functools.wraps(plain)
        def stand_in(*args: object, **kwargs: object) -> object:
            return refusals[0]() if refusals else plain(*args, **kwargs)

        return _replaced(owner, name, stand_in)

    import torch.distributed

    dist: Any = torch.distributed
    with (
        guarded(_c10d(), "rendezvous"),
        guarded(_c10d(), "_new_process_group_helper"),
        guarded(dist.TCPStore, "__init__"),
    ):
        try:
            yield
        finally:
            refusals.clear()


def using_gloo_backend(backend: object) -> contextlib.AbstractContextManager[None]:
    """The next group that torch opens gets this backend, in place of a new one."""
    plain = _c10d().ProcessGroupGloo

    def once(*args: object, **kwargs: object) -> object:
        _c10d().ProcessGroupGloo = plain  # torch goes on to use it as a type
        return backend

    return _replaced(_c10d(), "ProcessGroupGloo", once)


def operator_name(value: Any) -> str | None:
    """What `pkgutil.resolve_name` calls an operator, or a namespace of them, under `torch.ops`."""
    ops = sys.modules.get("torch._ops")
    if ops and issubclass(type(value), ops.OpOverload | ops.OpOverloadPacket):
        return f"torch:ops.{value}"
    if ops and type(value) is ops._OpNamespace:
        return f"torch:ops.{value.name}"
    return None


def tensor_hooks(tensor: Any) -> list[object]:
    """A tensor's hooks, less those that torch.utils.hooks.unserializable_hook lets pickle drop."""
    tables = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    hooks = [hook for table in tables for hook in table.values()]
    return [hook for hook in hooks if not hasattr(hook, "__torch_unserializable__")]


def untyped_storage(storage: Any) -> Any:
    """The memory of a storage of either kind. `untyped()` would warn of deprecation."""
    return getattr(storage, "_untyped_storage", storage)


def typed_storage(storage: Any, dtype: Any) -> object:
    """What unpickling a storage gives."""
    import torch

    kind: Any = torch.TypedStorage
    return kind(wrap_storage=untyped_storage(storage), dtype=dtype, _internal=True)


def group_timeout(group: Any) -> float | None:
    with contextlib.suppress(Exception):
        backends = [group._get_backend(device) for device in group._device_types]
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
        options = [getattr(backend, "wrapped_pg", backend).options for backend in backends]
        return float(min(option._timeout for option in options).total_seconds())
    return None


def collective_ops() -> dict[str, tuple[Any, list[str]]]:
    """Each c10d operator by name, with the names of its arguments."""
    import torch

    found = {}
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("c10d::"):
            name = full_name.removeprefix("c10d::")
            op = getattr(torch.ops.c10d, name).default
            found[name] = op, [argument.name for argument in op._schema.arguments]
    return found


def keys_below_backend_select() -> Any:
    import torch

    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def redispatcher(op: Any) -> Any:
    """`op.redispatch`, without a Python frame between ours and the backend."""
    return op._handle.redispatch_boxed


def no_torch_function() -> Any:
    import torch

    return torch._C.DisableTorchFunction


def future_class() -> Any:
    import torch

    return torch._C.Future


def dense_parts(tensor: Any) -> tuple[Any, ...]:
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """torch.compile traces any Python that runs at a graph break. This needs no import of it."""
    import torch

    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def destroy_library(library: Any) -> None:
    if hasattr(library, "_destroy"):  # an old torch waits for the last reference to go
        library._destroy()


def reduce_op_of_caller() -> int | None:
    """For a torch whose dispatcher does not tell: the op that the Python function was given."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("pytest_distgpu."):
        frame = frame.f_back
    if frame.f_globals is not vars(_c10d()):
        return None
    reduce_op = getattr(frame.f_locals.get("opts"), "reduceOp", None)
    return None if reduce_op is None else int(reduce_op.op)


def waits_natively(frame: FrameType) -> bool:
    if calls_operator(frame):
        # Other frames there may hold a half-built op, whose str() fails.
        called = frame.f_code.co_name in ("__call__", "redispatch")
        return called and "wait_tensor" in str(frame.f_locals.get("self"))
    return frame.f_code.co_name in _NATIVE_WAITS.get(frame.f_globals.get("__name__", ""), ())


def calls_operator(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._ops"


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def calls_module(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("_wrapped_call_impl", "_call_impl")


def serves_rpc() -> bool:
    rpc = getattr(sys.modules.get("torch._C"), "_distributed_rpc", None)
    return bool(rpc and rpc._is_current_rpc_agent_set())


def count_modes() -> tuple[int, int]:
    """The numbers of dispatch modes and of function modes that are active in this thread."""
    import torch

    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
