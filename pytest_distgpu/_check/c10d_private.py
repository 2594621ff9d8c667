"""The private names of torch that only the check of groups, handles and buffers leans on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

C10D = "torch.distributed.distributed_c10d"
_API = (C10D, "torch.distributed.c10d_logger")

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


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def api_depth(frames: Sequence[FrameType]) -> int:
    """How many of `frames`, innermost first, lie inside a function of `torch.distributed`."""
    return max((i + 1 for i, frame in enumerate(frames) if module_of(frame) in _API), default=0)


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
    caller = frame.f_back and frame.f_back.f_code.co_name
    return (frame.f_code.co_name, caller) == ("_new_process_group_helper", "_new_group_with_tag")


def label(group: Any) -> str:
    """The name of the mesh dimension that a group was made for, or its `group_desc`."""
    text = str(getattr(group, "group_desc", ""))
    unnamed = text in ("undefined", "default_pg", "mesh_default") or text.startswith("mesh_dim_")
    return "" if unnamed else text.removeprefix("mesh_")


def is_eager(group: Any) -> bool:
    return getattr(group, "bound_device_id", None) is not None


def forbid_inlining(function: Any) -> None:
    """Makes torch.compile break the graph at a wrapper, as at the C++ function that it wraps."""
    function._torchdynamo_disable = True


def core() -> Any:
    return sys.modules["torch"]._C


def is_in_backward() -> bool:
    return bool(core()._current_graph_task_id() != -1)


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


def push_mode(mode: Any) -> None:
    _modes()._push_mode(mode)


def remove_mode(mode: Any) -> None:
    """Takes a mode off this thread's stack, also from under others."""
    stack = [_modes()._pop_mode() for _ in _modes()._get_current_dispatch_mode_stack()]
    for other in reversed(stack):
        if other is not mode:
            push_mode(other)


def leaves_it_to_a_subclass(types: Sequence[Any]) -> bool:
    """Whether a mode should step aside, to see the plain tensors inside a DTensor or the like."""
    native = core()
    overrides = (
        kind.__torch_dispatch__ is not native._disabled_torch_dispatch_impl for kind in types
    )
    return any(overrides) and not native._len_torch_dispatch_stack()


def bare(operator: Any) -> Any:
    """What calls an operator, without a Python frame of torch's."""
    return getattr(operator, "_op", operator)


def schema(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def decomposition(operator: Any) -> Any:
    """What runs an operator that is only a composite of others, or None."""
    native = core()
    has = functools.partial(native._dispatch_has_kernel_for_dispatch_key, operator.name())
    if native._dispatch_has_kernel(operator.name()) and has("CompositeImplicitAutograd"):
        key = native.DispatchKey.CompositeImplicitAutograd
        return None if has("CPU") else functools.partial(operator._op_dk, key)
    return None


def has_storage(tensor: Any) -> bool:
    """Whether it is a strided tensor whose values lie in its own storage."""
    torch = sys.modules["torch"]
    plain = type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    strided = plain and tensor.layout == torch.strided and not tensor.is_nested
    return bool(strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor))
