"""What we ask of torch's autograd engine. All of its private names are in this module."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")

_autograd: Any = torch._C._autograd


def task() -> int:
    """Identifies the running `backward()`, or is -1. A reentrant checkpoint starts its own."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return task() != -1


def is_plain_backward() -> bool:
    """False in `torch.autograd.grad()` and in `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def in_transform() -> bool:
    """Inside vmap, grad or another transform of torch.func."""
    return bool(torch._C._are_functorch_transforms_active())


def will_run(node: Any) -> bool:
    """Raises RuntimeError for a leaf that `torch.autograd.grad()` was asked about."""
    return bool(torch._C._will_engine_execute_node(node))


def after_task(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Nodes are numbered as they are made, and the engine runs the highest number first."""
    return int(_autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def never_compile(*functions: Any) -> None:
    """Keeps torch.compile from taking these, or what they call, for frames of the user's code.

    It is what `torch._dynamo.eval_frame.skip_code` does, which would import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def is_building_graph() -> bool:
    """Whether torch.compile is trying an operation of the program, to add it to its graph."""
    return torch._dynamo.utils.get_current_node() is not None


def require_visible_hooks() -> None:
    if not hasattr(_autograd, "_top_saved_tensors_default_hooks"):
        raise RuntimeError(
            f"FSDP cannot see activation checkpoints on torch {torch.__version__}, and would "
            "compute wrong gradients under them. Install torch 2.8 or later."
        )


def _innermost_hooks() -> Any:
    return _autograd._top_saved_tensors_default_hooks(True)


def active_pack_hook() -> object:
    """The innermost saved-tensor hook, or None."""
    hooks = _innermost_hooks()
    return hooks[0] if hooks else None


def outermost_checkpoint() -> object:
    """Identifies the non-reentrant checkpoint that is running or recomputing, or is None."""
    stack = []
    while hooks := _innermost_hooks():  # torch shows only the top of its stack
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    found = None
    for pack, unpack in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(pack, unpack)
        if found is None and getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            found = pack
    return found


def gradient_hook_count(parameter: torch.Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


class PerBackward(Generic[T]):
    """Holds a value until the running `backward()` ends.

    Only the engine's callback refers to it strongly, so a backward that raises leaves nothing
    behind for the next one to trip over.
    """

    def __init__(self) -> None:
        self._value: Callable[[], T | None] = lambda: None

    def get(self) -> T | None:
        return self._value()

    def begin(self, value: T, finish: Callable[[T], None]) -> T:
        def end() -> None:
            try:
                with torch.no_grad():
                    finish(value)
            finally:
                self.clear()

        self._value = weakref.ref(value)
        after_task(end)
        return value

    def clear(self) -> None:
        self._value = lambda: None
