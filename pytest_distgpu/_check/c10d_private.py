"""The private names of torch that only the check of groups, handles and buffers leans on."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from traceback import walk_stack
from types import FrameType
from typing import Any

C10D = "torch.distributed.distributed_c10d"
API = (C10D, "torch.distributed.c10d_logger")

# Takes the ranks and `use_hashed_name`. Without a hash it counts, which needs every rank.
NAME_GROUP = "_process_group_name"

# The methods of ProcessGroup that start a call and return its handle, in any version.
CALL_METHODS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced", "gather", "gather_single", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource"),
)
START_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
WAIT_FOR_ALL = "_wait_for_pending_works"
# The functions of torch._C that take futures into C++: for collect_all() and for torch.jit.wait().
TAKE_FUTURES = ("_collect_all", "wait")
RUN_BACKWARD = "_engine_run_backward"  # of torch.autograd
EVAL_FRAME = "torch._dynamo.eval_frame"
SET_EVAL_FRAME = ("set_eval_frame", "_maybe_set_eval_frame")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def api_depth(frames: Sequence[FrameType]) -> int:
    """How many of `frames`, innermost first, lie inside a function of `torch.distributed`."""
    return max((i + 1 for i, frame in enumerate(frames) if module_of(frame) in API), default=0)


def _frame_of(function: str, frames: Iterable[FrameType]) -> FrameType | None:
    return next((f for f in frames if f.f_code.co_name == function and module_of(f) == C10D), None)


def batch_size(frames: Iterable[FrameType]) -> int:
    """The length of the list, if `frames` are inside `batch_isend_irecv()`, and else 0."""
    frame = _frame_of("batch_isend_irecv", frames)
    return len(frame.f_locals["p2p_op_list"]) if frame else 0


def names_a_backend(frames: Iterable[FrameType]) -> bool:
    """Whether `frames` are inside a `new_group()` that was given a backend."""
    frame = _frame_of("new_group", frames)
    return bool(frame and frame.f_locals["backend"])


def new_group_options(frame: FrameType) -> tuple[str, Any]:
    """The backend and the timeout of a new group, from the frame that called NAME_GROUP."""
    return str(frame.f_locals.get("backend")), frame.f_locals.get("timeout")


def connects_a_subgroup(frame: FrameType) -> bool:
    """Whether this innermost frame is where `new_group()` waits for the members."""
    if frame.f_code.co_name != "_new_process_group_helper":
        return False
    callers = (caller for caller, _ in walk_stack(frame.f_back))  # it may have been wrapped
    return _frame_of("_new_group_with_tag", callers) is not None


def label(group: Any) -> str:
    """The name of the mesh dimension that a group was made for, or its `group_desc`."""
    text = str(getattr(group, "group_desc", ""))
    unnamed = text in ("undefined", "default_pg", "mesh_default") or text.startswith("mesh_dim_")
    return "" if unnamed else text.removeprefix("mesh_")


def has_nccl(group: Any) -> bool:
    return bool(group._get_backend_name() == "nccl")


def is_eager(group: Any) -> bool:
    return getattr(group, "bound_device_id", None) is not None


def forbid_inlining(function: Any) -> None:
    """Makes torch.compile break the graph at a wrapper, as at the C++ function that it wraps."""
    function._torchdynamo_disable = True


@functools.cache
def core() -> Any:
    return sys.modules["torch"]._C


def graph_task() -> int:
    """The id of the backward pass that this thread works for, or -1."""
    return int(core()._current_graph_task_id())


def is_in_backward() -> bool:
    return graph_task() != -1


def is_compiling() -> bool:
    return sys.modules["torch._guards"].CompileContext.try_get() is not None


class DispatchKey:
    """A key for each thread to turn on and off. An operator with no kernel for it passes it by."""

    def __init__(self, name: str) -> None:
        native, ops = core(), sys.modules["torch._ops"]
        key = native._parse_dispatch_key(name)
        self.include = functools.partial(native._dispatch_tls_set_dispatch_key_included, key)
        self.exclude = functools.partial(native._dispatch_tls_set_dispatch_key_excluded, key)
        self.excluded = functools.partial(
            native._ExcludeDispatchKeyGuard, native.DispatchKeySet(key)
        )
        self._fallback = native._dispatch_library("IMPL", "_", name)
        self._fallback.fallback_fallthrough()
        # Higher-order operators are dispatched in Python, which knows nothing of that fallback.
        ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for operator in ops._higher_order_ops.values():
            operator.fallthrough(key)


def aten_operators_with_kernels() -> list[str]:
    """The names of those that are not only composites of others."""
    registered = core()._dispatch_get_registrations_for_dispatch_key
    composites = set(registered("CompositeImplicitAutograd")).difference(registered("CPU"))
    names = core()._dispatch_get_all_op_names()
    return [name for name in names if name.startswith("aten::") and name not in composites]


def schema_named(name: str) -> Any:
    base, _, overload = name.partition(".")
    return core()._dispatch_find_schema_or_throw(base, overload).schema()


def operator_named(name: str) -> Callable[..., Any]:
    """What calls an operator, without a Python frame of torch's."""
    base, _, overload = name.partition(".")
    call: Callable[..., Any] = core()._get_operation_overload(base, overload)[0]
    return call


@functools.cache
def storage_id() -> Callable[[Any], int]:
    """The function that gives the id of a tensor's storage, and makes no Python object for it."""
    function: Callable[[Any], int] = core()._storage_id
    return function


def id_of_storage(storage: Any) -> int:
    return int(storage._cdata)


def tensor_id(tensor: Any) -> int:
    return int(tensor._cdata)


def sole_holder(tensor: Any, storage: Any) -> int | None:
    """The id of the tensor, if nothing holds its storage but it and the storage's Python object."""
    return tensor_id(tensor) if core()._storage_Use_Count(storage._cdata) == 2 else None


def has_function_mode() -> Callable[[], bool]:
    function: Callable[[], bool] = core()._is_torch_function_mode_enabled
    return function


@functools.cache
def _modes() -> Any:
    import torch.utils._python_dispatch as modes

    return modes


def mode_class() -> Any:
    """A base class for a dispatch mode that leaves torch.compile and control flow as they are."""

    class Mode(_modes().TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # that wrapper would import dynamo, which takes seconds

    return Mode


def no_modes() -> Any:
    """A context in which no dispatch mode sees an operator."""
    return core()._DisableTorchDispatch()


@contextlib.contextmanager
def pushed(mode: Any) -> Iterator[None]:
    """Enters a mode without setting the flags by which torch's Python code takes other paths."""
    _modes()._push_mode(mode)
    try:
        yield
    finally:
        _modes()._pop_mode()


def goes_to_a_subclass(tensors: Iterable[Any]) -> bool:
    return leaves_it_to_a_subclass(map(type, tensors))


def leaves_it_to_a_subclass(types: Iterable[Any]) -> bool:
    """Whether a DTensor or the like gets an operator next. A mode, as in tracing, comes first."""
    native = core()
    overrides = (
        kind.__torch_dispatch__ is not native._disabled_torch_dispatch_impl for kind in types
    )
    return any(overrides) and not native._len_torch_dispatch_stack()


def bare(operator: Any) -> Any:
    """What calls an operator, without a Python frame of torch's."""
    return getattr(operator, "_op", operator)


def operator_name(operator: Any) -> str:
    """With its overload, or "" for a higher-order operator."""
    return str(operator.name()) if hasattr(operator, "_schema") else ""


def has_storage(tensor: Any) -> bool:
    """Whether it is a strided tensor whose values lie in its own storage."""
    torch = sys.modules["torch"]
    plain = type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    strided = plain and tensor.layout == torch.strided and not tensor.is_nested
    return bool(strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor))
